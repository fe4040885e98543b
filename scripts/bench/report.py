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


@dataclass
class Weights:
    """One engine's weights at one width: their size and error, or why it has none."""

    size: int = 0
    size_of: str = ""
    kl: float | None = None
    failure: str = ""

    def __str__(self) -> str:
        kl = "" if self.kl is None else f", KL {self.kl:.3g}"
        return self.failure or f"{self.size / 1e6:.1f} MB {self.size_of}{kl}"


def markdown(
    caption: str, results: list[Result], weights: dict[str, dict[str, Weights]]
) -> str:
    """Return a table of rates and ratios with each width's weights, and one of flags."""
    engines = list(dict.fromkeys(e for row in weights.values() for e in row))
    rates = [["Weights", "Work", "Ratio (range)", *engines]]
    flags = [["Weights", "Work", *engines[1:]]]
    for width, row in weights.items():
        for r in (r for r in results if r.width == width):
            spread = f"{min(r.ratios):.2f}-{max(r.ratios):.2f}"
            ratio = f"**{median(r.ratios):.2f}x** ({spread})"
            rates.append([width, r.title, ratio, *(_rate(r, e) for e in engines)])
            flags.append([width, r.title, *(r.flags.get(e, "") for e in engines[1:])])
        rates.append(
            [width, "Size, error", "", *(str(row.get(e, "")) for e in engines)]
        )
    legend = "Rates are medians in tokens a second. The best peer's is in italics."
    return f"{caption}\n{legend}\n\n{_table(rates)}\n{_table(flags)}"


def _rate(result: Result, engine: str) -> str:
    if engine not in result.rates:
        return ""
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
    palette = "#4c8fd6", "#58b08a", "#e8a33d", "#a583cf", "#d9776c"
    colours = {w.name: c for w, c in zip(WIDTHS, palette, strict=True)}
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
