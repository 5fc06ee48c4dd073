"""Shows the agent the time at which its step really ran, so that a date in a prompt or a rule stays the same."""

import asyncio
import ctypes
import datetime as dt
import gc
import math
import random
import time
from collections.abc import Callable
from typing import Any

from ..sandbox import origins, scopes

# These read the clock for the project, as for a default value or in a template.
_HELPERS = {"arrow", "pendulum", "dateutil", "django", "jinja2", "pydantic", "attr"}
_time, _monotonic, _sleep, _async_sleep = time.time, time.monotonic, time.sleep, asyncio.sleep


class Clock:
    """Tells the time within one step, which began at `start` and had ended by `end`."""

    def __init__(self, start: float, end: float, draw: "random.Random | None" = None) -> None:
        """With a `draw`, each reading is some later moment of the step. Otherwise all runs read the same."""
        self.start, self.end, self.reads = start, end, 0
        self.made_at = _monotonic()
        self._draw, self._last = draw, start
        self._pace = draw.choice((0.02, 0.3, 1, 1)) if draw else 0
        self._first_read: dict[Any, float] = {}

    def now(self, site: Any) -> float:
        self.reads += 1
        # A line that keeps reading the clock sees the seconds pass, or it might wait for ever.
        waited = math.floor(_monotonic() - self._first_read.setdefault(site, _monotonic()))
        if self._draw:
            self._last += self._pace * self._draw.random() * max(self.end - self._last, 0.01)
        return (self._last if self._draw else self.end) + waited + self.reads / 1e6


def _reading() -> "tuple[Clock, float] | None":
    if (scope := scopes.active()) is None or scope.clock is None or (frame := origins.caller()) is None:
        return None
    if not (origins.in_project(frame) or origins.package_of(frame) in _HELPERS):
        return None
    return scope.clock, scope.clock.now((frame.f_code, frame.f_lasti))


def _now() -> float:
    return reading[1] if (reading := _reading()) else _time()


def _stopwatch(real: Callable[[], float]) -> Callable[[], float]:
    def read() -> float:
        return reading[0].made_at + reading[1] - reading[0].start if (reading := _reading()) else real()

    return read


def _needs_no_sleep() -> bool:
    """Tells whether to skip a sleep: in a replay, and before another try at what the sandbox has refused."""
    scope = scopes.active()
    return scope is not None and bool(scope.refusals or (scope.skips_sleep and origins.in_project(origins.caller())))


def install() -> None:
    localtime, gmtime, strftime = time.localtime, time.gmtime, time.strftime
    replaced: dict[str, Callable[..., Any]] = {
        "time": _now,
        "monotonic": _stopwatch(_monotonic),
        "perf_counter": _stopwatch(time.perf_counter),
        "localtime": lambda seconds=None: localtime(_now() if seconds is None else seconds),
        "gmtime": lambda seconds=None: gmtime(_now() if seconds is None else seconds),
        "strftime": lambda form, moment=None: strftime(form, moment or localtime(_now())),
        "sleep": lambda seconds: _sleep(min(seconds, 0.001) if _needs_no_sleep() else seconds),
    }
    # Like the originals, they must not become methods where a class keeps one, as logging's formatters do.
    vars(time).update({name: staticmethod(function) for name, function in replaced.items()})
    vars(asyncio)["sleep"] = _sleep_async
    _set_on_builtin(dt.date, today=lambda kind: kind.fromtimestamp(_now()))
    _set_on_builtin(
        dt.datetime,
        now=lambda kind, tz=None: kind.fromtimestamp(_now(), tz),
        utcnow=lambda kind: kind.fromtimestamp(_now(), dt.timezone.utc).replace(tzinfo=None),
    )


async def _sleep_async(delay: float, result: Any = None) -> Any:
    return await _async_sleep(min(delay, 0.001) if _needs_no_sleep() else delay, result)


def _set_on_builtin(kind: type, **methods: Callable[..., Any]) -> None:
    """Sets methods on a built-in class itself. A subclass would be another type to pydantic and to the serializer."""
    gc.get_referents(kind.__dict__)[0].update({name: classmethod(method) for name, method in methods.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
