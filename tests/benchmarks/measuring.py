"""Timing, and the table of results."""

import gc
import statistics
import time
from typing import NamedTuple


class Result(NamedTuple):
    work: str
    figure: str
    detail: str
    target: str
    met: bool


def once(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _median(work):
    """Of as many runs as fit in a third of a second."""
    gc.collect()
    times = [once(work)]
    while sum(times) < 0.3:
        times.append(once(work))
    return statistics.median(times)


def compared(baseline, ours):
    """Five turns each, so that a busy moment slows both. A baseline of over ten seconds gets one."""
    ours()
    theirs, own = [], []
    for _ in range(5):
        own.append(_median(ours))
        if not theirs or theirs[0] < 10:
            theirs.append(_median(baseline))
    return statistics.median(theirs), statistics.median(own)


def side_by_side(first, second, runs=61):
    """For work of about equal length."""
    pairs = [(once(first), once(second)) for _ in range(runs)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def _ms(duration):
    return f"{duration * 1000:,.{2 if duration < 0.01 else 0}f} ms"


def faster(work, baseline, ours, target):
    ratio = baseline / ours
    figure = f"{ratio:,.{1 if ratio < 20 else 0}f}× faster"
    return Result(work, figure, f"{_ms(baseline)} → {_ms(ours)}", f"{target:,}×", ratio >= target)


def within(work, small, large, target):
    return Result(
        work, f"{large / small:.2f}×", f"{_ms(small)} → {_ms(large)}", f"within {target}×", large / small <= target
    )


def under(work, value, target, unit):
    return Result(work, f"{value:.{0 if value > 20 else 1}f} {unit}", "", f"under {target} {unit}", value < target)


def reported(work, figure, detail=""):
    """A figure without a target."""
    return Result(work, figure, detail, "", True)
