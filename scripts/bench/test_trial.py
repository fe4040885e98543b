"""Check how a trial decides between two settings."""

import unittest

from trial import beats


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
