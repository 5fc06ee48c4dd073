"""Infers the answers that a task's calls got, where the thread keeps only what the node made of them.

A guess is accepted only if the node then writes what was recorded. The search changes one part at a time, and keeps
each change that brings the node's result nearer to the record.
"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product, takewhile
from typing import Any

from ...protocol.rows import JsonObject
from ..attempts import Attempt, Steps
from ..learnt import Answer, Outcome
from ..passes import Pass
from ..recording import RecordedTask
from ..values import equal, leaves
from .calls import ModelCall
from .guesses import Clues, placeholder

_MAX_ATTEMPTS, _SECONDS, _MAX_CALLS = 250, 3, 40
_FEW, _COMBINATIONS = 6, 48
Key = tuple[int, str]  # a call's number, and a field of its answer or "" for the answer's form
Choices = dict[Key, Any]


@dataclasses.dataclass
class _Slot:
    first: Any
    others: Callable[[], list[Any]]
    number: int  # of its placeholder


@dataclasses.dataclass(frozen=True)
class _Form:
    """Stands for an answer that is built field by field: an object, or a call of `tool`."""

    tool: str = ""


class Search:
    def __init__(self, owner: Pass, attempt: Attempt, recorded: RecordedTask, expected: Outcome) -> None:
        self._pass, self._recorded, self._expected = owner, recorded, expected
        self._replies = owner.recording.replies_at(attempt.position)
        self._clues = Clues(expected, lambda: owner.reach(attempt).texts)
        self._slots: dict[Key, _Slot] = {}
        self._numbers: dict[tuple[str, int], int] = {}
        self._choices: Choices = {}
        self._used: list[Key] = []  # by the attempt that is running
        self._last, self._attempts, self._deadline = attempt, 0, 0.0

    def answer(self, attempt: Attempt, call: Any) -> Answer | None:
        """Returns the current guess for this call."""
        taken = {key[0] for key in self._used}
        if len(taken) >= _MAX_CALLS:
            return None
        # Calls that are made side by side arrive in any order, so a known request keeps its number.
        request = call.digest, sum(other.digest == call.digest for other in attempt.made)
        number = self._numbers.get(request)
        if number is None or number in taken:
            number = self._numbers[request] = next(n for n in range(_MAX_CALLS) if n not in taken)
        return self._reply(attempt, number, call) if call.kind == "model" else self._result(number, call)

    def _chosen(self, key: Key, first: Callable[[str], Any], others: Callable[[str], list[Any]]) -> Any:
        if key not in self._slots:
            text = placeholder(number := len(self._slots))
            self._slots[key] = _Slot(first(text), lambda: others(text), number)
        self._used.append(key)
        return self._choices.get(key, self._slots[key].first)

    def _reply(self, attempt: Attempt, number: int, call: ModelCall) -> Answer:
        nth = sum(other.kind == "model" for other in attempt.made) - 1
        structured = _Form(call.forced_tool) if call.forced_tool or call.schema else None

        def first(text: str) -> Any:
            if nth < len(self._replies) and (is_genuine(self._replies[nth]) or not structured):
                return {"reply": nth}
            return structured or next(iter(self._clues.replies()[nth:]), text)

        def others(text: str) -> list[Any]:
            stored = [*({"reply": n} for n in range(len(self._replies))), *self._clues.replies()]
            forms = [*map(_Form, call.tools), *([] if call.forced_tool else [_Form()])]
            parsed = [_Form()] * ("loads" in self._pass.reach(attempt).names)
            return [*stored, *forms] if structured else [*stored, text, *parsed, *self._clues.texts(), *forms]

        chosen = self._chosen((number, ""), first, others)
        if isinstance(chosen, _Form):
            fields = self._fields(number, nth, chosen, call.tools.get(chosen.tool) if chosen.tool else call.schema)
            calls = [{"name": chosen.tool, "args": fields, "id": f"call_inferred_{number}"}]
            chosen = {"content": "", "tool_calls": calls} if chosen.tool else {"content": json.dumps(fields)}
        elif type(chosen) is dict and chosen.keys() == {"reply"}:
            return {"reply": chosen["reply"], "position": attempt.position}
        elif not (type(chosen) is dict and "raw" in chosen):
            chosen = {"content": chosen if type(chosen) is str else json.dumps(chosen)}
        return {"value": chosen, "inferred": True}

    def _result(self, number: int, call: Any) -> Answer:
        stored = self._pass.recording.tool_result(call, self._last.position)
        known: list[Any] = [stored.message.content] if stored else []
        with suppress(ValueError, TypeError, IndexError):
            known.append(json.loads(known[0]))
        chosen = self._chosen(
            (number, ""),
            lambda text: known[0] if known else text,
            lambda text: [*known, text, *self._clues.of_type(dict, list, str, int, float, bool), _Form()],
        )
        value = self._fields(number, 0, chosen, None) if isinstance(chosen, _Form) else chosen
        return {"value": value, "inferred": not (known and value in known)}

    def _fields(self, number: int, nth: int, form: _Form, schema: "JsonObject | None") -> JsonObject:
        """Guesses each field of an answer. Without a schema, the keys are those that the node's code names."""
        root = schema or {"properties": {word: {} for word in self._clues.words() if word.isidentifier()}}

        def guesses(name: str) -> Callable[[str], list[Any]]:
            return lambda text: self._clues.fitting(name, root["properties"][name], root, nth, text)

        return {
            name: self._chosen((number, f"{form.tool}.{name}"), lambda text, n=name: guesses(n)(text)[0], guesses(name))  # type: ignore[misc]
            for name in root.get("properties", {})
        }

    def run(self, first: Attempt, *, patience: float = 1) -> Steps[tuple[Attempt, bool]]:
        """Searches on from `first`, which has run. Returns the last attempt, and whether it gave what was recorded."""
        self._deadline = time.monotonic() + _SECONDS
        best = yield from self._filled_in(first)
        kept, score, keys = self._choices, self._score(best), list(self._used)
        if best.scope.drew or best.scope.clock.reads:
            done = yield from self._pass.matches(best, self._recorded, unchanged=True)
        else:
            done = self._pass.is_close(best, self._recorded)
        improved, hopeless = True, best.scope.refusals and best.error
        while improved and not (done or hopeless):
            improved = False
            for move in takewhile(lambda _: self._may_go_on(patience), self._moves(keys)):
                attempt = yield from self._filled_in((yield from self._try({**kept, **move})))
                done = self._pass.is_close(attempt, self._recorded)
                if done or self._score(attempt) > score:
                    kept, score, keys, improved = self._choices, self._score(attempt), list(self._used), True
                    break
        if not done and not self._last.nested:
            done = yield from self._pass.matches((yield from self._try(kept)), self._recorded, unchanged=True)
        if done and len({key[0] for key in keys}) > 1:
            yield from self._forget_needless(keys)
        return self._last, done

    def _may_go_on(self, patience: float) -> bool:
        return (
            self._attempts <= _MAX_ATTEMPTS * patience and time.monotonic() < self._deadline and not self._last.nested
        )

    def _moves(self, keys: list[Key]) -> Iterator[Choices]:
        """Yields the changes to try. Each slot's likeliest guesses come before any slot's unlikely ones."""
        guesses = {key: self._slots[key].others() for key in reversed(keys)}
        # Flags and enums often count only together, as in `if urgent and level == "high"`.
        few = {key: options for key, options in guesses.items() if key[1] and len(options) <= _FEW}
        for rank in range(max(map(len, guesses.values()), default=0)):
            yield from ({key: options[rank]} for key, options in guesses.items() if rank < len(options))
            for together in islice(product(*few.values()), _COMBINATIONS) if rank == 1 and len(few) > 1 else ():
                yield dict(zip(few, together, strict=True))

    def _try(self, choices: Choices) -> Steps[Attempt]:
        self._choices, self._used, self._attempts = choices, [], self._attempts + 1
        self._last = self._pass.again(self._last, search=self)
        yield self._last
        return self._last

    def _filled_in(self, attempt: Attempt) -> Steps[Attempt]:
        """Tries what the recording has in each place where a placeholder has reached the result."""
        behind = {} if attempt.nested else self._clues.behind(self._pass.outcome(attempt))
        found = {key: behind[self._slots[key].number] for key in self._used if self._slots[key].number in behind}
        return (yield from self._try({**self._choices, **found})) if found else attempt

    def _score(self, attempt: Attempt) -> tuple[bool, int, int]:
        ours, theirs = leaves(outcome := self._pass.outcome(attempt)), leaves(self._expected)
        agreeing = sum(equal(part, theirs[path]) for path, part in ours.items() if path in theirs)
        shape = -len(ours.keys() ^ theirs.keys())
        ended_alike = outcome is not None and outcome.keys() == self._expected.keys()
        return ended_alike, 2 * agreeing + shape if ended_alike else 0, 0 if ended_alike else len(attempt.made)

    def _forget_needless(self, keys: list[Key]) -> Steps[None]:
        """Drops each guess that makes no difference, so that it cannot pass for a fact in a later request."""
        kept = self._choices
        for key in (key for key in keys if not key[1] and not self._last.nested):
            if not isinstance(kept.get(key, self._slots[key].first), _Form):
                attempt = yield from self._try({**kept, key: placeholder(self._slots[key].number)})
                kept = self._choices if self._pass.is_close(attempt, self._recorded) else kept
        if self._choices is not kept:
            yield from self._try(kept)

    def alternatives(self) -> Steps[list[Attempt]]:
        """Returns attempts with other answers that give the recorded result too, and so may be the real ones."""
        kept, found = self._choices, []
        self._deadline = time.monotonic() + _SECONDS
        for key in list(self._used):
            for other in _variations(kept.get(key, self._slots[key].first)):
                if self._last.nested or time.monotonic() > self._deadline:
                    break
                attempt = yield from self._try({**kept, key: other})
                found += [attempt] if self._pass.is_close(attempt, self._recorded) else []
        if self._choices is not kept:
            yield from self._try(kept)
        return found

    @property
    def last(self) -> Attempt:
        return self._last


def _variations(value: Any) -> list[Any]:
    if type(value) is str:
        return [other for other in (value.swapcase(), f" {value}\n", f"{value} and more") if other != value]
    return [not value] if type(value) is bool else [value + 1] if type(value) in (int, float) else []


def is_genuine(reply: Any) -> bool:
    """Tells whether a model gave this message, as opposed to the node having made it up."""
    return bool(reply.response_metadata or reply.usage_metadata or str(reply.id).startswith(("run-", "lc_run")))
