"""Answers the experiment's calls: from the operator, else from the record, else live. Otherwise the fork asks."""

from collections.abc import Mapping
from typing import Any

from ...common.fakes import Fakes
from ...errors import Refusal
from ...protocol.messages import ModelRequest, ModelResponse
from ...protocol.results import Ask, AskKind
from ...stand_ins import embeddings
from ...wire import Wire
from ..attempts import Attempt, Steps, Unanswered
from ..comparison import findings
from ..comparison.changes import Changes
from ..learnt import Answer
from ..lessons import Lessons, trial_key
from ..passes import Pass, in_a_call
from ..recording import digest
from ..values import plain
from . import live, recorded_answers, tool_code
from .calls import ModelCall, ToolCall
from .fakes import is_argument, reply_parts, text_of, tool_result
from .guesses import holds_placeholder
from .provider_replies import embedding_response


class Answers:
    def __init__(self, owner: Pass, lessons: Lessons, changes: Changes, wire: Wire) -> None:
        self._pass, self._lessons, self._changes, self._wire, self._job = owner, lessons, changes, wire, owner.job
        self._fakes = Fakes(self._job["fakes"], self._job["fakes_used"], is_argument)
        self._trials: dict[str, str | None] = {}

    def fake(self, attempt: Attempt, name: str) -> Any:
        if (fake := self._take_fake(attempt, name, {})) and not any(call["name"] == name for call in attempt.calls):
            attempt.note_fake(name, fake[0])
        return fake and fake[1]

    def _take_fake(self, attempt: Attempt, name: str, arguments: Any) -> "tuple[str, Any] | None":
        if fake := self._fakes.take(name, arguments):
            attempt.off_record = True
            attempt.undo.append(lambda: self._fakes.put_back(fake[0]))
        return fake

    def model(self, attempt: Attempt, call: ModelCall) -> Any:
        attempt.made.append(call)
        if attempt.script is not None or attempt.trial:
            return recorded_answers.give_again(self._pass, attempt, call)
        nth = sum(other.kind == "model" for other in attempt.made)
        key, answer = digest(["model", attempt.position, nth]), self._lessons.answer(attempt, call)
        known = self._is_known(attempt, call)
        was = None if answer or known else self._compare(attempt, call, nth)
        if self._changes.is_new_request(attempt, call) and (answer or key in self._job["answers"]):
            attempt.findings.append(findings.new_request(attempt))
        if key in self._job["answers"]:
            return self._given(attempt, call, key)
        if (number := self._written_for(attempt, answer, nth)) is not None:
            attempt.off_record = True
            attempt.calls.append({"kind": "model", "name": call.name, "answer": "operator", "rule": f"#{number}"})
            parts = reply_parts(self._job["replies"][number]["answer"], key, call.forced_tool)
            return recorded_answers.as_reply(call, parts)
        if answer and self._job["live"] != "always":
            stored = "reply" in answer and recorded_answers.stored_reply(self._pass, answer)
            if other := stored and self._changes.other_model(call, stored):
                attempt.findings.append(findings.other_model(attempt, call, other))
            return recorded_answers.give(self._pass, attempt, call, answer)
        nearest = self._pass.recording.replies_at(attempt.position)
        content = {"request": call.messages, "exact": call.exact, "hint": nearest[0] if nearest else None}
        ask = _ask(attempt, "model", key, call.name, content)
        # A replay pays only for what has changed, and nothing is sent that holds a made-up text.
        needless = self._job["replay"] and (known or not self._pass.was_attempted(attempt))
        if not self._job["live"] or needless or attempt.stopped or holds_placeholder(call.request):
            raise _stop(attempt, call, ask)
        try:
            reply, kept = live.ask(call, self._wire)
        except live.Refused as refusal:
            attempt.off_record = True  # so that the node is not copied instead
            raise _stop(attempt, call, {**ask, "why": str(refusal)}) from None
        self._wire.send({"type": "reply", "key": key, "reply": kept})
        self._job["answers"][key] = kept
        self._job["live_keys"].append(key)
        return self._same_again(attempt, call, reply, was) or self._given(attempt, call, key)

    def _written_for(self, attempt: Attempt, answer: Answer | None, nth: int) -> int | None:
        """Returns the number of the operator's reply that replaces what the source's model said to this call."""
        if not self._job["replies"] or not (said := recorded_answers.said(self._pass, attempt, answer, nth)):
            return None
        # Blocks of text are joined in more ways than one.
        text, calls = "".join(text_of(said["content"]).split()), [call["id"] for call in said.get("tool_calls", ())]
        steps = {level[0] for level in (*attempt.position, *attempt.source_position)}
        for number, reply in enumerate(self._job["replies"]):
            theirs = reply["replaces"]
            if theirs["step"] in steps and ("".join(theirs["text"].split()), theirs["calls"]) == (text, calls):
                return number
        return None

    def _is_known(self, attempt: Attempt, call: Any) -> bool:
        """Tells whether the base made this very call in this task."""
        return attempt.lesson is not None and any(call.digest == entry[2] for entry in attempt.lesson["calls"])

    def _compare(self, attempt: Attempt, call: ModelCall, nth: int) -> Answer | None:
        """Notes how the request differs from the base's in the same place, and returns the answer that the base got."""
        if (lesson := attempt.lesson or self._lessons.at(attempt)) is None:
            return None
        theirs = [request for kind, _, request in lesson["calls"] if kind == "model"]
        if nth > len(theirs) or theirs[nth - 1] == call.digest:
            return None
        if (was := self._lessons.request(theirs[nth - 1])) is None:
            raise Refusal("The base's process has ended, so a changed request cannot be compared. Run the fork again.")
        attempt.findings.append(findings.changed_request(attempt, call, was))
        return next((answer for request, answer in lesson["given"] if request == theirs[nth - 1]), None)

    def _given(self, attempt: Attempt, call: ModelCall, key: str) -> Any:
        answer, is_live = self._job["answers"][key], key in self._job["live_keys"]
        attempt.off_record = True
        attempt.note("model", call.name, "live" if is_live else "operator")
        if is_live:
            return answer if call.http else recorded_answers.as_reply(call, answer)
        return recorded_answers.as_reply(call, reply_parts(answer, key, call.forced_tool))

    def _same_again(self, attempt: Attempt, call: ModelCall, reply: Any, was: Answer | None) -> Any:
        """Returns the recorded reply if the live one says the same, since the two then differ only in their ids."""
        if call.http or not was or "reply" not in was:
            return None
        recorded = recorded_answers.stored_reply(self._pass, was)
        if plain(reply.model_copy(update={"name": recorded.name})) != plain(recorded):
            return None
        again = recorded_answers.give(self._pass, attempt, call, was)
        attempt.calls[-1]["answer"] = "live"
        return again

    def embedding(self, attempt: Attempt, request: ModelRequest) -> ModelResponse | None:
        """Answers a request for embeddings. Returns None to let the request run into the sandbox's lock."""
        if attempt.script is not None or attempt.trial or not attempt.position:
            return None
        if (vector := self.fake(attempt, embeddings.FAKE)) is not None:
            return embedding_response(request, vector)
        if not self._job["live"] or embeddings.index.made_up or (self._job["replay"] and attempt.lesson):
            return None
        if (key := digest(["embedding", request["body"]])) not in self._job["answers"]:
            reply = self._wire.send({"type": "live", **request})
            if "refusal" in reply:
                return None
            self._wire.send({"type": "reply", "key": key, "reply": reply["response"]})
            self._job["answers"][key] = reply["response"]
        attempt.off_record = True
        attempt.note("model", embeddings.FAKE, "live")
        response: ModelResponse = self._job["answers"][key]
        return response

    def tool(self, attempt: Attempt, call: ToolCall) -> Steps[Any]:
        if attempt.trial:  # one tool that is being tried calls another
            return tool_code.result_of((yield from tool_code.within(attempt, attempt.scope)))
        attempt.made.append(call)
        given = ("", self._job["answers"][call.digest]) if call.digest in self._job["answers"] else None
        if fake := given or self._take_fake(attempt, call.name, call.arguments):
            attempt.off_record = True
            attempt.note_fake(call.name, fake[0])
            return tool_result(call.name, fake[1], call.id)
        as_it_was = self._same_context(attempt, call)
        by_hand = self._lessons.answer(attempt, call) if as_it_was and not call.id else None
        result = recorded_answers.tool_result(self._pass, attempt, call) if as_it_was and call.id else None
        if self._enters(attempt, call, answered=bool(by_hand or result)):
            if run := (yield from tool_code.entered(attempt)):
                attempt.note("tool", call.name, "code")
                return tool_code.result_of(run)
            if attempt.off_record:
                by_hand = result = None
        made_before = by_hand or result or self._is_known(attempt, call)
        if made_before and (run := (yield from self._if_changed(attempt, call))):
            attempt.note("tool", call.name, "code")
            return tool_code.result_of(run)
        if call.id is None and attempt.script is not None:
            return recorded_answers.give_again(self._pass, attempt, call)
        if by_hand:
            return recorded_answers.give(self._pass, attempt, call, by_hand)
        if result:
            return recorded_answers.give_result(self._pass, attempt, call, result, self._lessons.answer(attempt, call))
        nearest = self._pass.recording.result_of(call.id, attempt.position)
        content = {"request": call.arguments, "hint": nearest and nearest.message, "exact": None}
        ask = _ask(attempt, "tool", call.digest, call.name, content)
        if call.context and not as_it_was:
            ask["why"] = "The tool also reads the state or an answer, which differs from what it read in the source."
        raise _stop(attempt, call, ask)

    def _same_context(self, attempt: Attempt, call: ToolCall) -> bool:
        """Tells whether the tool gets what it got in the source, beside its arguments."""
        if attempt.lesson and call.id and self._is_known(attempt, call):
            return call.digest not in attempt.lesson["unanswered"]
        return call.context in self._lessons.learnt["contexts"].get(call.digest, [""])

    def _enters(self, attempt: Attempt, call: ToolCall, *, answered: bool) -> bool:
        """Tells whether to run a subagent. One with a recorded result and no steps runs only if it may have a fake."""
        if not (self._pass.contained and call.is_subagent):
            return False
        has_steps = attempt.source_position in self._pass.recording.runs
        return has_steps or not answered or bool(self._job["fakes"].keys() & call.reach.texts.keys())

    def _if_changed(self, attempt: Attempt, call: ToolCall) -> "Steps[Attempt | None]":
        """Tries a tool whose code has changed, since its recorded result says nothing of the new code."""
        name, certain = f"`{call.name}`", self._changes.certain(f"tool {call.name}", call.reach)
        possible = self._changes.possible(call.reach) if self._job["checking"] else []
        self._changes.remember(f"tool {call.name}", call.reach)
        if not certain and (yield from self._gives_another_result(attempt, call)):
            certain = ["what it uses"]
        if not (certain or possible):
            return None
        run = (yield from tool_code.tried(attempt)) if self._pass.contained else None
        if certain:
            problem = (
                "it writes to the Store" if run and run.remembered else "" if run else "it cannot run in the sandbox"
            )
            attempt.findings.append(
                findings.changed_code("unverified" if problem else "changed", attempt, name, certain, problem)
            )
        else:
            text = f"The tool {name} uses {findings.listed(possible)}, which changed after the thread ran."
            attempt.findings.append(
                findings.finding("changed" if run else "unknown", attempt, f"the code of {name} may have changed", text)
            )
        return run

    def _gives_another_result(self, attempt: Attempt, call: ToolCall) -> Steps[bool]:
        """Tells whether the tool's result differs from the base's. It may use data that no fingerprint finds."""
        trials = self._lessons.learnt["trials"]
        key = trial_key(attempt.lesson["position"] if attempt.lesson else (), call)
        if key not in trials:
            return False
        if key not in self._trials:  # as often as in the base, since a tool may keep count
            self._trials[key] = yield from tool_code.steady_result(attempt)
        return trials[key] is not None and self._trials[key] != trials[key]


def _ask(attempt: Attempt, kind: AskKind, key: str, name: str, content: Mapping[str, Any]) -> Ask:
    return {"kind": kind, "key": key, "node": attempt.node, "name": name, "content": findings.for_server(content)}


def node_ask(attempt: Attempt, key: str, hint: Any) -> Ask:
    """Asks for the result of a node that needs something outside, which no fake and no recording can replace."""
    ask = _ask(attempt, "node", key, attempt.node, {"request": attempt.task.input, "hint": hint, "exact": None})
    tried = "; ".join(attempt.scope.blocked[:3])
    return {
        **ask,
        "any_value": in_a_call(attempt.task),
        "why": f"The node tried to {tried}. The sandbox does not allow that, so the node's result is not known.",
    }


def _stop(attempt: Attempt, call: Any, ask: Ask) -> Unanswered:
    attempt.asks.append(ask)
    return attempt.stop(call.digest)
