"""Check how a trial decides between two settings."""

import unittest
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock, patch

from cells import CELLS, Rates, Workload
from commands import BenchError
from trial import Settings, Workshop, beats


class SearchTest(unittest.TestCase):
    def search(self, run: Callable[[Path, Workload, list[str]], Rates]) -> Settings:
        """Return the choice for a peer that has one flag, in the cell of 16 streams."""
        with TemporaryDirectory() as name, patch("trial.note"):
            folder = Path(name)
            (folder / "q8_0.gguf").touch()
            peer = Mock(library=folder, run=run, choices=lambda _: {"x": ("", "-x")})
            return Workshop(folder, folder, folder).best(peer, "int8", CELLS[1], {})

    def test_the_faster_flag_wins(self) -> None:
        best = self.search(lambda _, __, flags: Rates(1, 110 if flags else 100))
        self.assertEqual(best, {"weights": "q8_0", "x": "-x"})

    def test_a_cell_that_always_fails_is_an_error(self) -> None:
        def run(_: Path, workload: Workload, __: list[str]) -> Rates:
            if workload.streams > 1:
                raise BenchError("no batches")
            return Rates(1, 1)

        with self.assertRaisesRegex(BenchError, "no batches"):
            self.search(run)


class BeatsTest(unittest.TestCase):
    def test_two_pairs_out_of_three_decide_however_the_machine_drifts(self) -> None:
        self.assertTrue(beats(iter([(110, 100), (190, 200), (55, 50)])))
        self.assertFalse(beats(iter([(220, 200), (95, 100), (95, 100)])))
        self.assertTrue(beats(iter([(110, 100), (110, 100)])))

    def test_the_incumbent_keeps_a_near_tie(self) -> None:
        self.assertFalse(beats(iter([(101, 100), (101, 100)])))

    def test_a_rout_or_a_failure_needs_one_pair(self) -> None:
        self.assertTrue(beats(iter([(150, 100)])))
        self.assertTrue(beats(iter([(1, 0)])))
        self.assertFalse(beats(iter([(0, 1)])))
        self.assertFalse(beats(iter([(0, 0)])))
