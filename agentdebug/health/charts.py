"""Computes the shapes of the health page's charts. A chart stretches to its card, so its labels are HTML."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from agentdebug.health.source_stats import AGES, Figures

WIDTH, HEIGHT = 1000, 100
_AGE_LABELS = ("under 1 h", "to 6 h", "to 1 day", "to 7 days", "to 30 days", "older")

Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    points: Sequence[Point]  # seconds since 1970, and a value


class Line(NamedTuple):
    name: str
    path: str
    latest: str


class Chart(NamedTuple):
    lines: list[Line]
    ticks: list[str]  # from the top
    start: float
    summary: str  # for those who do not see it


class Bar(NamedTuple):
    label: str
    value: int
    percent: float


def over_time(series: Sequence[Series], gap: float, shown: Callable[[int], str]) -> Chart | None:
    """Returns a line chart of the series, or None if they have no points.

    The axis starts at zero, so that a small change looks small. A line breaks where nothing was sampled for `gap`
    seconds.
    """
    if not (points := [point for one in series for point in one.points]):
        return None
    start, end = min(at for at, _ in points), max(at for at, _ in points)
    top = _round_above(max(value for _, value in points))

    def path(points: Sequence[Point]) -> str:
        steps, last = [], -math.inf
        for at, value in points:
            x = WIDTH * (at - start) / (end - start) if end > start else WIDTH
            place = f"{x:.1f} {HEIGHT * (1 - value / top):.1f}"
            steps.append(f"L{place}" if at - last <= gap else f"M{place}h0")  # a round cap makes a lone point a dot
            last = at
        return "".join(steps)

    drawn = [one for one in series if one.points]
    changes = [
        f"{one.name}: from {shown(int(one.points[0][1]))} to {shown(int(one.points[-1][1]))},"
        f" at most {shown(int(max(value for _, value in one.points)))}."
        for one in drawn
    ]
    lines = [Line(one.name, path(one.points), shown(int(one.points[-1][1]))) for one in drawn]
    return Chart(lines, [shown(top), shown(top // 2), "0"], start, " ".join(changes))


def _round_above(value: float) -> int:
    """Returns an even, round number that is at least `value`."""
    unit = 10 ** int(math.log10(max(value, 1)))
    return next(int(n * unit) for n in (1.2, 1.6, 2, 3, 4, 6, 8, 10) if n * unit >= value and n * unit % 2 == 0)


def bars(values: Sequence[tuple[str, int]]) -> list[Bar]:
    """Returns bars whose lengths are relative to the largest value. Any value above zero gets a visible bar."""
    most = max([1, *(value for _, value in values)])
    return [Bar(label, value, round(max(1.5, 100 * value / most), 1) if value else 0) for label, value in values]


def age_bars(ages: Figures) -> list[Bar]:
    running = [0, *(ages["within"][name] for name in AGES), ages["count"]]
    return bars([(label, high - low) for label, (low, high) in zip(_AGE_LABELS, pairwise(running), strict=True)])
