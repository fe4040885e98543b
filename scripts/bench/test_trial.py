"""Check how a trial decides between settings, and which ones a model then gets."""

import unittest
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from trial import Winners, beats, search


class SearchTest(unittest.TestCase):
    def test_each_change_that_helps_is_kept(self) -> None:
        rates = {"": 100, "-x": 110, "-x -y": 105, "-x -z": 120}
        with patch("trial.note"):
            best = search({name: ("", f"-{name}") for name in "xyz"}, rates.__getitem__)
        self.assertEqual(best, {"x": "-x", "y": "", "z": "-z"})

    def test_an_untried_model_borrows_all_but_the_micro_batch(self) -> None:
        choices: dict[str, tuple[str, ...]] = {
            "x": ("-a", "-b"),
            "micro-batch": ("-ub 512", "-ub 128"),
        }
        with TemporaryDirectory() as folder:
            winners = Winners(Path(folder, "flags.json"))
            self.assertEqual(winners.flags("key", "small", choices), "-a -ub 512")
            winners.put("key", "small", {"x": "-b", "micro-batch": "-ub 128"})
            self.assertEqual(winners.flags("key", "small", choices), "-b -ub 128")
            self.assertEqual(winners.flags("key", "large", choices), "-b -ub 512")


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
