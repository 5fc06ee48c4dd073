"""Takes one call through the ledger: admits it, sends it, and records what came of it."""

import asyncio
import dataclasses
import inspect
import json
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from . import admission, crewai_runs, identities, results, tables, values
from .admission import Call, Decision
from .arguments import first_identity_of, identity_of, stored
from .errors import Held, Refused
from .places import GraphRun, NotReadYet
from .storage import Storage
from .tables import Operation

_PATIENCE_SECONDS = 2
_TRIES_REMEMBERED = 10_000
_YES = (True, "yes", "approve", "approved", "accept")

GUARDS: dict[str, "Guard"] = {}
"""By tool, for the dashboard's runner, which makes lookups and compensations."""

_operation_id: ContextVar["str | None"] = ContextVar("operation_id", default=None)
_taken: OrderedDict[tuple[str, str], set[int]] = OrderedDict()
_taken_lock = threading.Lock()


def current_operation_id() -> "str | None":
    """Returns the id of the operation that is being sent, or None outside a guarded call.

    The id stays the same when the call is sent again, so give it to the provider as the idempotency key. Use this in a
    tool that `Ledger.middleware` guards, which has no `operation_id` parameter.

        payments.refund(order, cents, idempotency_key=current_operation_id())
    """
    return _operation_id.get()


@dataclasses.dataclass
class Ticket:
    """An admitted call and its operation. Without an `attempt_id`, the call has happened and is not sent again."""

    call: Call
    operation: Operation
    attempt_id: "str | None"  # None: it has happened before
    release: Callable[[], None]


@dataclasses.dataclass
class Guard:
    """Takes the calls of one guarded function through the ledger, with the options of `Ledger.operation`."""

    storage: Storage
    tool: str
    key: "str | Callable[..., object] | None" = None
    idempotent: bool = False
    identity: "Sequence[str] | None" = None
    timeout: float = 60
    lookup: "Callable[..., Any] | None" = None
    compensate: "Callable[..., Any] | None" = None
    approval: "bool | Callable[..., object]" = False
    returns: Any = None  # the function's annotation
    wraps_a_tool: bool = False
    closed_over: "dict[str, Any] | None" = None  # what a factory built into the function

    def run(self, arguments: dict[str, Any], send: Callable[[str], Any], **more: Any) -> Any:
        """Calls `send` with the operation's id and records the outcome, or returns the result of the earlier call."""
        ticket = self.admit(self._call(arguments, **more))
        if ticket.attempt_id is None:
            return results.restored(ticket.operation)
        token = _operation_id.set(ticket.operation.id)
        try:
            result = self.sender(ticket, send)(ticket.operation.id)
        except BaseException as error:
            self.record(ticket, error=error)
            raise
        finally:
            _operation_id.reset(token)
        self.record(ticket, result=result)
        return result

    async def arun(self, arguments: dict[str, Any], send: Callable[[str], Any]) -> Any:
        """Does what `run` does for an async function. The ledger is read and written in another thread."""
        ticket = await asyncio.to_thread(self.admit, self._call(arguments))
        if ticket.attempt_id is None:
            return results.restored(ticket.operation)
        token = _operation_id.set(ticket.operation.id)
        try:
            result = self.sender(ticket, send)(ticket.operation.id)
            result = await result if inspect.isawaitable(result) else result
        except BaseException as error:
            await asyncio.to_thread(self.record, ticket, error=error)
            raise
        finally:
            _operation_id.reset(token)
        await asyncio.to_thread(self.record, ticket, result=result)
        return result

    def sender(self, ticket: Ticket, send: Callable[[str], Any]) -> Callable[[str], Any]:
        """Returns the function that sends the call. A crash drill replaces this method to put its stand-in there."""
        return send

    def _call(self, arguments: dict[str, Any], **more: Any) -> Call:
        """Builds the `Call` for these arguments. If it needs approval, a person is asked first, with `interrupt()`."""
        counted = arguments if self.identity is None else {name: arguments.get(name) for name in self.identity}
        abilities = ",".join(name for name in ("lookup", "compensate") if getattr(self, name))
        call = Call(
            self.tool, arguments, stored(arguments), identity_of(self.tool, counted, self.closed_over), self.idempotent,
            abilities, self.timeout, GraphRun.current(), self._business_key(arguments), **more,
        )  # fmt: skip
        call.first_identity = first_identity_of(counted)
        call.in_crewai = None if call.run or more else crewai_runs.current_site()
        if call.in_crewai and call.key is None and crewai_runs.is_resumed():
            raise Held(f"CrewAI does not say whether a call repeats an earlier one, so {self.tool} needs key=.")
        if call.in_crewai and self.approval:
            raise Held(f"approval= asks with LangGraph's interrupt(), so {self.tool} cannot use it in CrewAI.")
        if self.approval is True or (self.approval and invoke(self.approval, arguments)):
            call.strictly = True
            answer = sys.modules["langgraph.types"].interrupt(_question(call))
            if not _approves(answer):
                raise Refused(f"{self.tool} was not approved.")
        return call

    def _business_key(self, arguments: dict[str, Any]) -> "str | None":
        if self.key is None:
            return None
        if isinstance(self.key, str):
            key = arguments[self.key] if self.key in arguments else self.key.format(**arguments)
        else:
            key = invoke(self.key, arguments)
        if key is None or key == "":
            raise ValueError(f"The business key of {self.tool}() is empty.")
        if values.loses_content(str(key)):
            raise ValueError(f"The business key of {self.tool}() is made of a secret, or of an object's address.")
        return str(key)

    def admit(self, call: Call) -> Ticket:
        """Commits the intent to send a call, or finds its earlier result. Raises `Held` if neither is safe."""
        call.objection = _objection(call)
        release = _take_slot(call)
        try:
            decision = self._decide(call, resend=not self.lookup)
            assert decision.operation
            if self.lookup and not decision.attempt_id and not decision.operation.settled:
                with suppress(Exception):  # a lookup that fails has not found it
                    self.look_up(decision.operation)
                decision = self._decide(call, resend=True)
            operation = decision.operation
            assert operation
            if not decision.attempt_id and operation.state != "confirmed":
                sent = f"{self.tool} was sent" + (f" for {call.key!r}" if call.key else "")
                raise Held(f"{sent} and its outcome is unknown. Settle {operation.id} first.", operation.id)
        except BaseException:
            release()
            raise
        return Ticket(call, operation, decision.attempt_id, release)

    def _decide(self, call: Call, *, resend: bool) -> Decision:
        """Returns the decision on a call. It waits briefly for a hold that a parallel call may lift."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            if (decision := self._try_to_decide(call, time.monotonic() < deadline, resend)) is None:
                continue
            if decision.held and not decision.may_clear:
                raise decision.held
            if not decision.held:
                return decision
            time.sleep(0.05)

    def _try_to_decide(self, call: Call, patient: bool, resend: bool) -> "Decision | None":
        """Returns the decision, or None if checkpoints had to be read first and the caller should try again.

        A saver that waits for SQLite's lock cannot be read, so checkpoints are read while the ledger does not hold that
        lock.
        """
        if call.run:
            call.run.may_read = not self.storage.locks_its_file
        with self.storage.transaction(call.scope) as session, suppress(NotReadYet):
            return admission.decide(session, call, patient=patient, resend=resend)
        assert call.run and call.place
        call.run.may_read = True
        with self.storage.transaction(None) as session:
            identities.find(session, call.scope, call.slot, call.identities, call.place, call.run)
        return None

    def record(self, ticket: Ticket, result: Any = None, error: "BaseException | None" = None) -> None:
        """Stores the result or the error of a call that was sent."""
        assert ticket.attempt_id
        if error is not None:
            ticket.release()  # whoever calls again with these arguments is trying again
        with self.storage.transaction(ticket.call.scope) as session:
            if error is None:
                tables.succeed(session, ticket.operation.id, ticket.attempt_id, *results.stored(result))
            else:
                tables.fail(session, ticket.operation.id, ticket.attempt_id, repr(error), isinstance(error, Refused))

    def look_up(self, operation: Operation) -> bool:
        """Asks the provider about an operation, and confirms it if the provider has it.

        Returns whether it did. False proves nothing, as the call may still be on its way.
        """
        assert self.lookup
        named = {**json.loads(operation.arguments), "operation_id": operation.id}
        if (result := _finished(invoke(self.lookup, named, sole="operation_id"))) is None or result is False:
            return False
        with self.storage.transaction(operation.id) as session:
            tables.confirm_by_lookup(session, operation.id, *results.stored(result))
        return True

    def undo(self, operation: Operation) -> Any:
        """Runs the compensation of an operation. That is an operation too, whose key is the id of the one it undoes."""
        compensate, result = self.compensate, results.restored(operation)
        assert compensate
        arguments = json.loads(operation.arguments)

        def send(operation_id: str) -> Any:
            named = {**arguments, "result": result, "original_id": operation.id, "operation_id": operation_id}
            return _finished(invoke(compensate, named, sole="result"))

        guard = Guard(self.storage, f"undo {self.tool}", lambda: operation.id, timeout=self.timeout)
        return guard.run(arguments, send, compensates=operation.id, thread_id=operation.thread_id)

    def operation(self, operation_id: str) -> "Operation | None":
        with self.storage.transaction(operation_id) as session:
            return next(iter(tables.operations(session, "WHERE id = ?", [operation_id])), None)


class _Arguments(dict[str, Any]):
    """A call's arguments, which can be read as items or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def invoke(function: Callable[..., Any], named: dict[str, Any], sole: "str | None" = None) -> Any:
    """Calls a user's function, such as a key or a lookup, with those of the `named` values that it has parameters for.

    If its first parameter has none of those names, that one gets the value named `sole`, or else all of the values.
    """
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return function(**named)
    names = [
        parameter.name for parameter in parameters if parameter.name in named or parameter.default is parameter.empty
    ]
    keywords = {name: named[name] for name in names if name in named}
    if names and names[0] not in named:
        return function(named[sole] if sole else _Arguments(named), **keywords)
    return function(**keywords)


def _finished(result: Any) -> Any:
    """Returns the result, after running it to its end if it is a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # this one may be running a loop
        return thread.submit(asyncio.run, result).result()


def _take_slot(call: Call) -> Callable[[], None]:
    """Sets the call's place and slot, and returns a function that frees the slot.

    Identical calls in one try of a task are numbered, so that each is an operation of its own. One that raises gives
    its number back.
    """
    if call.key is not None or call.run is None:
        return lambda: None
    call.place = call.run.place()
    with _taken_lock:
        taken = _taken.setdefault((call.place.execution, call.scope + call.identity), set())
        taken.add(number := min(set(range(len(taken) + 1)) - taken))
        if len(_taken) > _TRIES_REMEMBERED:
            _taken.popitem(last=False)
    call.slot = values.digest(call.scope, call.place.levels[-1].task_id, call.identity, number)
    return lambda: taken.discard(number)


def _question(call: Call) -> dict[str, Any]:
    return {
        "question": f"Allow {call.tool}?",
        "action": call.tool,
        "args": json.loads(call.text),
        "answers": ["approve", "deny"],
    }


def _approves(answer: Any) -> bool:
    if isinstance(answer, dict):
        answer = answer.get("approved", answer.get("type"))
    return answer is True or (isinstance(answer, str) and answer.lower() in _YES)


def _objection(call: Call) -> "str | None":
    """Returns why a person's answer does not cover this call, or None if nothing speaks against it.

    A node runs again from its start when it is answered, and may then come to other arguments than it showed.
    """
    if call.run is None or not (answers := call.run.answers):
        return None
    asked = call.run.question()
    if call.strictly:
        return None if _question(call) in asked else f"The approval was not given for these arguments of {call.tool}."
    name = values.contradiction(call.arguments, asked, answers)
    return name and f"The person who was asked saw another {name} than {call.tool} is now called with."
