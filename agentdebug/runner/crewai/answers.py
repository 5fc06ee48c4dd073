"""Answers a fork's calls to models and tools, and its questions: from the operator, the record or a live model."""

import contextvars
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..common import model_clients
from ..common.fakes import Fakes, error_in
from ..protocol import received
from ..protocol.crewai_rows import Event, parsed, reply_in
from ..protocol.messages import AnsweredBy, CallKind, CallReport, ModelRequest, ModelResponse
from ..protocol.rows import JsonObject
from ..sandbox import origins, scopes
from ..wire import Wire
from . import objects, reports
from .entries import Entry, request_in, signature_of
from .experiments import Experiment, current
from .journal import new_event, new_id
from .loading import Loaded
from .patches import Answer
from .runs import Stop, ToolCall
from .threads import Thread

_PROVIDERS_WORDS = re.compile(r"^[\w ]{1,30} API call failed: ")
_live: contextvars.ContextVar["tuple[Wire, list[Event]] | None"] = contextvars.ContextVar("live", default=None)


class _NotLive(BaseException):
    """The live call was not made, or failed. It is not an `Exception`, or the provider's client would try again."""


def install() -> None:
    def relay(request: ModelRequest) -> "ModelResponse | None":
        if (live := _live.get()) is None:
            return None
        reply = live[0].send({"type": "live", **request})
        if "refusal" in reply:
            raise _NotLive(reply["refusal"])
        return reply["response"]

    model_clients.install(relay)


class Answerer(Experiment):
    def __init__(self, loaded: Loaded, thread: Thread, job: received.Fork, wire: Wire, step: int) -> None:
        super().__init__(loaded, thread, job, wire, step)
        self._fakes = Fakes(job["fakes"], job["fakes_used"])
        self._given = [list(pair) for pair in job["interrupt_answers"]]
        self._failed: dict[str, str] = {}  # by signature: an agent tries a failed call again

    def _called(self, kind: CallKind, name: str, answer: AnsweredBy, rule: str = "") -> None:
        report: CallReport = {"kind": kind, "name": name, "answer": answer}
        if unit := current.get():
            unit.calls.append({**report, "rule": rule} if rule else report)
        if answer not in ("recording", "code"):  # the steps stay aligned, so that a tool's new result shows as such
            self.depart()

    def note(self, event: Event, origin: "Entry | None" = None) -> None:
        if (live := _live.get()) and event["type"].startswith("llm_call_"):
            live[1].append(event)
        elif not event["type"].startswith("flow_input_"):  # `question` records those
            super().note(event, origin)

    def new_model(self, llm: Any, given: dict[str, Any], start: Event, real: Callable[[], Any]) -> "Answer | None":
        speaker, signature, request = (
            (start["agent_role"] or "model").strip(),
            signature_of("model", start),
            request_in(start),
        )
        is_own = origins.project_name(getattr(inspect.getmodule(type(llm).call), "__file__", None) or "<>")
        entry = self.recording.take("model", signature, failures=False) if self.job["live"] != "always" else None
        if is_own and not entry:  # its `call` may record nothing, or only pass the call on
            return None
        self.gate(speaker)
        key, unit = self.key_for(signature), current.get()
        if unit:
            unit.requests.append(request)
        if entry and entry.end:
            return self._recorded_reply(llm, given, start, entry, key)
        if self.job["replay"] and (error := self._failure(signature)):
            self._called("model", llm.model, "recording")
            raise RuntimeError(_PROVIDERS_WORDS.sub("", error))
        was = self._counterpart(start)
        if was and self.job["live"] != "always":
            found = reports.changed_request(unit.name if unit else speaker, request_in(was.start), request)
            self.report(found, start["event_id"])
        why, end = "", Event()
        if key not in self.job["answers"] and self.job["live"]:
            why, end = self._live_reply(key, real)
        if key not in self.job["answers"]:
            hint = reports.message("assistant", reply_in(was.end)) if was and was.end and was.succeeded else None
            shown = {"request": reports.conversation(request), "hint": hint, "exact": request}
            self.ask("model", key, llm.model, speaker, shown, why)
        self._called("model", llm.model, "live" if key in self.job["live_keys"] else "operator")
        return self._reply(llm, given, start, objects.written_reply(self.job["answers"][key], key), end, None)

    def _recorded_reply(self, llm: Any, given: dict[str, Any], start: Event, entry: Entry, key: str) -> Answer:
        assert entry.end
        said = reply_in(entry.end)
        for number, written in enumerate(self.job["replies"]):
            replaces, calls = written["replaces"], [call["id"] for call in said["tool_calls"]]
            if (replaces["text"], replaces["calls"]) == (said["content"], calls) and replaces["step"] <= self.step + 1:
                self._called("model", llm.model, "operator", f"#{number}")
                return self._reply(llm, given, start, objects.written_reply(written["answer"], key), entry.end, entry)
        self._called("model", llm.model, "recording")
        with suppress(Exception):  # only a count of tokens depends on it
            llm._track_token_usage_internal(entry.end["usage"])
        self._note_reply(start, entry.end, entry)
        return self.replied(llm, given, objects.recorded_reply(entry.end))

    def _reply(
        self, llm: Any, given: dict[str, Any], start: Event, reply: JsonObject, like: Event, origin: "Entry | None"
    ) -> Answer:
        response = objects.response_of(reply)
        kind = "tool_call" if isinstance(response, list) else "llm_call"
        self._note_reply(
            start, {"messages": start["messages"], **like, "response": response, "call_type": kind}, origin
        )
        return self.replied(llm, given, reply)

    def _note_reply(self, start: Event, end: Event, origin: "Entry | None") -> None:
        shared = {name: start[name] for name in ("task_id", "task_name", "agent_id", "agent_role", "model")}
        shared["call_id"] = new_id()
        self.note({**start, **shared})
        ids = {"type": "llm_call_completed", "event_id": new_id(), "started_event_id": start["event_id"]}
        self.note({**end, **shared, **ids, "fingerprint_metadata": None}, origin)

    def _failure(self, signature: str) -> str:
        if entry := self.recording.take("model", signature, failures=True):
            self._failed[signature] = entry.error
        return self._failed.get(signature, "")

    def _counterpart(self, start: Event) -> "Entry | None":
        """Takes the recorded call that this one has come in the place of."""
        unit, left = current.get(), self.recording.left("model")
        inside = unit and unit.recorded
        ours = [e for e in left if inside and e.began > inside.began and (not inside.end or e.began < inside.ended)]
        earlier = [entry for entry in self.past if entry.kind == "model" and not entry.used]
        for entry in (*earlier, *ours):
            if entry.start.get("agent_role") == start["agent_role"] and entry.signature != signature_of("model", start):
                entry.used = entry.done = True
                return entry
        return None

    def _live_reply(self, key: str, real: Callable[[], Any]) -> tuple[str, Event]:
        """Has the model's own client make the call through the worker. Returns why not, or the event of the reply."""
        token, scope = _live.set((self.wire, events := list[Event]())), scopes.stopping_at(scopes.NETWORK)
        try:
            with scopes.entered(scope):
                contextvars.copy_context().run(real)
        except _NotLive as refusal:
            return str(refusal), {}
        except scopes.Blocked:
            return "This model cannot be asked live: only the protocols of OpenAI and Anthropic are relayed.", {}
        finally:
            _live.reset(token)
        end = next((event for event in events if event["type"] == "llm_call_completed"), None)
        if end is None:
            return "CrewAI recorded no reply of the live model.", {}
        self.job["answers"][key] = reply_in(end)
        self.job["live_keys"].append(key)
        self.wire.send({"type": "reply", "key": key, "reply": reply_in(end)})
        return "", end

    def tool_begins(self, call: ToolCall) -> None:
        self.gate(call.start["tool_name"])
        self.note(call.start)
        self.unsent.add(call.start["event_id"])
        call.origin = self.recording.take("tool", signature_of("tool", call.start), failures=True)

    def new_tool(self, call: ToolCall, tool: Any, real: Callable[[], Any]) -> "Answer | None":
        name, arguments = call.start["tool_name"], parsed(call.start["tool_args"])
        key = self.key_for(signature_of("tool", call.start))
        if faked := self._faked(name, arguments, tool.name):
            return faked
        if call.origin:
            if tried := self._tried(name, tool, real, call.origin):
                return tried
            self._called("tool", name, "recording")
            self.copy_inside(call.origin)
            return Answer(self.result_of(call.origin))
        if key not in self.job["answers"]:
            was = next((e for e in self.recording.left("tool") if e.name == name and e.succeeded), None)
            self.ask("tool", key, name, name, {"request": arguments, "hint": was and was.end and was.end["output"]})
        self._called("tool", name, "operator")
        return _given(self.job["answers"][key])

    def direct_tool(self, name: str, arguments: Any) -> "Answer | None":
        return self._faked(name, arguments)

    def _faked(self, name: str, arguments: Any, other_name: str = "") -> "Answer | None":
        if (taken := self._fakes.take(name, arguments) or self._fakes.take(other_name, arguments)) is None:
            return None
        self._called("tool", name, "fake", taken[0])
        return _given(taken[1])

    def _tried(self, name: str, tool: Any, real: Callable[[], Any], origin: Entry) -> "Answer | None":
        """Runs a tool whose code has changed, since the recorded result says nothing of that code."""
        if not (changed := self.changes.behind(getattr(tool, "func", None) or type(tool))):
            return None
        scope, failure, result = scopes.stopping_at(scopes.ANYTHING), None, None
        if can_try := self.job["level"] == "kernel":
            try:
                with scopes.entered(scope):
                    result = real()
            except Stop:
                raise
            except BaseException as error:
                failure = error
        has_run = can_try and not scope.blocked and isinstance(failure, Exception | None)
        self.report(reports.changed_code(name, changed, has_run=has_run), origin)
        if not has_run:
            return None
        self._called("tool", name, "code")
        if (unit := current.get()) and (failure or str(result) != (origin.end or {}).get("output")):
            unit.alike = False
        if failure:
            raise failure
        return Answer(result)

    def question(self, message: str, output: Any, outcomes: Any) -> str:
        unit, output = current.get(), objects.plain(output)
        name = unit.name if unit else ""
        about = {"flow_name": self.progress.flow or "", "method_name": name}
        start = new_event("human_feedback_requested", **about, message=message, output=output, emit=outcomes)
        if (entry := self.past_one("question", start)) is not None:
            return _said(entry)
        asked = signature_of("question", start)
        key, given = self.key_for(asked), next((pair for pair in self._given if pair[0] == asked), None)
        entry = self.recording.take("question", asked, failures=False) if self.job["follow"] else None
        if key in self.job["answers"] or given:
            self._given = [pair for pair in self._given if pair is not given]
            answer = given[1] if given else self.job["answers"][key]
            answer = answer if isinstance(answer, str) else json.dumps(answer)
            self.depart()
        elif entry:
            answer = _said(entry)
        else:
            if self.job["follow"] and unit and self._recorded_end(unit):  # CrewAI records no answer to `input()`
                scopes.note("open the console to ask a person")
            was = next((entry for entry in self.recording.left("question") if entry.name == name), None)
            shown = {"question": message, **{k: v for k, v in {"output": output, "outcomes": outcomes}.items() if v}}
            content = reports.content({"request": shown, "hint": was and _said(was)})
            self.asks.append(
                {"kind": "interrupt", "key": key, "node": name, "name": name, "asked": asked, "content": content}
            )
            if self.progress.flow:
                self.note(new_event("method_execution_paused", **about, message=message, emit=outcomes))
            self.stop("interrupted", name)
        self.note(start)
        self.note(new_event("human_feedback_received", **about, feedback=answer), entry)
        return answer


def _given(value: Any) -> Answer:
    if error := error_in(value):
        raise error
    return Answer(value)


def _said(entry: Entry) -> str:
    assert entry.end
    return str(entry.end.get("feedback", entry.end.get("response")) or "")
