"""Turn the rounds' rates into ratios, a table and a chart."""

from dataclasses import dataclass, field
from html import escape
from statistics import median

from cells import WIDTHS

BELAY = "Belay"


@dataclass
class Result:
    """One cell at one width: every engine's rate in each round that it ran."""

    title: str
    width: str
    flags: dict[str, str]
    rates: dict[str, list[float]] = field(default_factory=dict)

    @property
    def best_peer(self) -> str:
        """The peer with the highest median, among those that ran every round."""
        rounds = len(self.rates[BELAY])
        return max(
            (peer for peer in self.flags if len(self.rates[peer]) == rounds),
            key=lambda peer: median(self.rates[peer]),
        )

    @property
    def ratios(self) -> list[float]:
        """Belay's rate over the best peer's, round by round."""
        pairs = zip(self.rates[BELAY], self.rates[self.best_peer], strict=True)
        return [ours / theirs for ours, theirs in pairs]


def markdown(caption: str, results: list[Result]) -> str:
    """Return a table of median rates and ratios, and one of the peers' flags."""
    peers = list(results[0].flags)
    rates = [["Work", "Weights", "Ratio (range)", BELAY, *peers]]
    flags = [["Work", "Weights", *peers]]
    for r in results:
        ratio = f"**{median(r.ratios):.2f}x** ({min(r.ratios):.2f}-{max(r.ratios):.2f})"
        rates.append([r.title, r.width, ratio, *(_rate(r, e) for e in (BELAY, *peers))])
        row = [r.title, WIDTHS[r.width], *(f"`{r.flags[peer]}`" for peer in peers)]
        if row not in flags:
            flags.append(row)
    legend = "Rates are medians in tokens a second. The best peer's is in italics."
    return f"{caption}\n{legend}\n\n{_table(rates)}\n{_table(flags)}"


def _rate(result: Result, engine: str) -> str:
    text = f"{median(result.rates[engine]):.1f}"
    return f"*{text}*" if engine == result.best_peer else text


def _table(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(caption: str, results: list[Result]) -> str:
    """Return an SVG with a bar for each median ratio, and a line for its range."""
    left, span, top, pitch = 210, 440, 50, 24
    most = max(1, *(max(r.ratios) for r in results))
    scale = span / most
    bottom = top + pitch * len(results)
    colours = dict(zip(WIDTHS, ("#4c8fd6", "#58b08a", "#e8a33d"), strict=True))
    rows = ""
    for row, r in enumerate(results):
        y, ratio = top + pitch * row, median(r.ratios)
        low, high = left + scale * min(r.ratios), left + scale * max(r.ratios)
        rows += f"""\
<text x="{left - 8}" y="{y + 13}" text-anchor="end">{r.title}, {r.width}</text>
<rect x="{left}" y="{y}" width="{scale * ratio:.1f}" height="18" fill="{colours[r.width]}"/>
<path d="M{low:.1f} {y + 9}H{high:.1f}" stroke="#222"/>
"""
    for tick in range(int(most) + 1):
        x = left + scale * tick
        label, ink = ("best peer", "#222") if tick == 1 else (f"{tick}x", "#bbb")
        rows += f"""\
<path d="M{x:.1f} {top - 4}V{bottom}" stroke="{ink}" stroke-dasharray="3"/>
<text x="{x:.1f}" y="{bottom + 16}" text-anchor="middle">{label}</text>
"""
    return f"""\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 {bottom + 28}" width="680"
 font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="20" font-size="14" font-weight="bold">Belay's rate over the best peer's</text>
<text x="12" y="37" fill="#666">{escape(caption)}</text>
{rows}</svg>
"""
