"""Check the arithmetic behind the published ratios against hand calculations."""

import json
import unittest
from math import log

from belay import rates_of
from cells import Rates, Workload
from commands import BenchError
from divergence import kl
from report import BELAY, Result, Weights, markdown


def chunk(seconds: float, index: int, tokens: int) -> tuple[float, bytes]:
    choice = {"index": index, "token_ids": [7] * tokens}
    return seconds, b"data: " + json.dumps({"choices": [choice]}).encode()


class RatesTest(unittest.TestCase):
    def test_decode_begins_when_every_stream_has_a_token(self) -> None:
        lines = [chunk(0.5, 1, 0), chunk(1, 0, 1), chunk(1.5, 0, 1), chunk(2, 1, 1)]
        lines += [chunk(3, 0, 1), chunk(4, 1, 2), chunk(9, 1, 0), (9, b"data: [DONE]")]
        self.assertEqual(rates_of(Workload(2, 10, 2), lines), Rates(20 / 2, 3 / 2))

    def test_missing_tokens_are_an_error(self) -> None:
        with self.assertRaisesRegex(BenchError, "sent 2 tokens, not 3"):
            rates_of(Workload(1, 10, 2), [chunk(1, 0, 1), chunk(2, 0, 1)])

    def test_ratios_are_against_the_best_median_round_by_round(self) -> None:
        rates: dict[str, list[float]] = {
            BELAY: [60, 90, 80],
            "steady": [30, 45, 20],
            "lucky once": [10, 99, 10],
            "pruned": [50],
        }
        flags = {name: "" for name in rates if name != BELAY}
        result = Result("", "", flags, rates)
        self.assertEqual((result.best_peer, result.ratios), ("steady", [2, 2, 4]))

    def test_a_row_has_medians_and_marks_the_best_peer(self) -> None:
        rates: dict[str, list[float]] = {
            BELAY: [60, 90, 80],
            "steady": [30, 45, 20],
            "pruned": [10, 20],
        }
        result = Result("Work", "int8", {"steady": "", "pruned": ""}, rates)
        weights = {
            BELAY: Weights(2_500_000, "in memory", 0.00123),
            "steady": Weights(3_000_000, "file"),
            "pruned": Weights(3_000_000, "file", 0.5),
            "absent": Weights(failure="No export"),
        }
        self.assertEqual(
            markdown("", [result], {"int8": weights}).splitlines()[5:7],
            [
                "| int8 | Work | **2.00x** (2.00-4.00) | 80.0 | *30.0* | 15.0 |  |",
                (
                    "| int8 | Size, error |  | 2.5 MB in memory, KL 0.00123 "
                    "| 3.0 MB file | 3.0 MB file, KL 0.5 | No export |"
                ),
            ],
        )


class DivergenceTest(unittest.TestCase):
    def test_the_unlisted_tokens_count_as_one(self) -> None:
        # 0.5 ln(0.5 / 0.8) + 0.25 ln(0.25 / 0.1) + 0.25 ln(0.25 / 0.1)
        got = kl([log(0.5), log(0.25)], [log(0.8), log(0.1)])
        self.assertAlmostEqual(got, 0.5 * log(1.5625))

    def test_rounding_past_a_sum_of_one_is_no_divergence(self) -> None:
        self.assertAlmostEqual(kl([log(0.5)] * 2, [log(0.500001)] * 2), 0, places=9)
