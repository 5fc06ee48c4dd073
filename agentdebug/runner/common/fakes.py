"""Picks the operator's fake for a call."""

import builtins
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ..protocol.rows import JsonObject


class Fakes:
    def __init__(
        self, fakes: JsonObject, used: Mapping[str, int], equal: Callable[[Any, Any], bool] = operator.eq
    ) -> None:
        """`equal` compares an argument of a call with the plain value that a case names."""
        self._fakes, self._used, self._equal = fakes, Counter(used), equal

    def take(self, tool: str, arguments: Any) -> "tuple[str, Any] | None":
        """Returns the rule that answers this call, and its fake. A sequence that has run out answers nothing.

        The first case that matches wins, unless another one names the same arguments and more.
        """
        if tool not in self._fakes:
            return None
        fake, found = self._fakes[tool], []
        for number, case in enumerate(fake["$cases"] if _is(fake, "$cases") else [{"when": {}, "then": fake}]):
            rule = f"{tool}#{number}"
            turns = case["then"]["$sequence"] if _is(case["then"], "$sequence") else None
            if self._matches(case["when"], arguments) and (turns is None or self._used[rule] < len(turns)):
                found.append((case["when"].keys(), rule, case["then"] if turns is None else turns[self._used[rule]]))
        for named, rule, result in found:
            if not any(named < other for other, _, _ in found):
                self._used[rule] += 1
                return rule, result
        return None

    def put_back(self, rule: str) -> None:
        self._used[rule] -= 1

    def _matches(self, wanted: JsonObject, arguments: Any) -> bool:
        given = arguments if isinstance(arguments, dict) else {}
        return all(name in given and self._equal(given[name], value) for name, value in wanted.items())


def _is(fake: Any, form: str) -> bool:
    return isinstance(fake, dict) and form in fake


def error_in(fake: Any) -> "Exception | None":
    """Returns the error that a fake raises, or None if it gives a result."""
    if not _is(fake, "$raise"):
        return None
    # A retry policy goes by the class.
    named, colon, text = str(fake["$raise"]).partition(":")
    kind = getattr(builtins, named, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        return kind(text.strip()) if colon else kind()
    return RuntimeError(fake["$raise"])
