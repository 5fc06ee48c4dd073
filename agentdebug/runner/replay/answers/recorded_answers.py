"""Gives a call what the thread recorded for it, in the shape that its caller expects."""

import copy
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.config import get_config
from langgraph.types import Command

from ..attempts import Attempt
from ..learnt import Answer
from ..lessons import position_of
from ..passes import Pass
from ..recording import ToolResult, messages_in
from .calls import ModelCall, ToolCall
from .fakes import ReplyParts, model_reply
from .provider_replies import written_response


def give(owner: Pass, attempt: Attempt, call: Any, answer: Answer) -> Any:
    """Answers a model, or a tool that the node's own code called, with a stored reply or an inferred value."""
    attempt.given.append((call, answer))
    attempt.note(call.kind, call.name, "inferred" if answer.get("inferred") else "recording")
    if "value" in answer:
        return copy.deepcopy(answer["value"]) if call.kind == "tool" else as_reply(call, answer["value"])
    reply = stored_reply(owner, answer).model_copy(deep=True)
    return as_reply(call, {"content": reply.content, "tool_calls": reply.tool_calls}) if call.http else reply


def stored_reply(owner: Pass, answer: Answer) -> Any:
    return owner.recording.replies_at(position_of(answer["position"]))[answer["reply"]]


def said(owner: Pass, attempt: Attempt, answer: "Answer | None", nth: int) -> "ReplyParts | None":
    """Returns the reply that the source got to a request or, if the request has changed, in its place."""
    if answer and "value" in answer:
        parts: ReplyParts = answer["value"]
        return parts
    replies: list[Any] = (
        [stored_reply(owner, answer)] if answer else owner.recording.replies_at(attempt.position)[nth - 1 :]
    )
    return {"content": replies[0].content, "tool_calls": replies[0].tool_calls} if replies else None


def as_reply(call: ModelCall, parts: ReplyParts) -> Any:
    return written_response(call.http, parts) if call.http else model_reply(parts, call.options)


def give_again(owner: Pass, attempt: Attempt, call: Any) -> Any:
    """Answers from the attempt's script. A request may hold a random id, so any to the same model or tool fits."""
    script = attempt.script or []
    alike = [entry for entry in script if (entry[0].kind, entry[0].name) == (call.kind, call.name)]
    if not alike:
        raise attempt.stop(call.digest)
    entry = next((entry for entry in alike if entry[0].digest == call.digest), alike[0])
    script.remove(entry)
    return give(owner, attempt, call, entry[1])


def tool_result(owner: Pass, attempt: Attempt, call: ToolCall) -> "ToolResult | None":
    """Returns the recorded result of a model's tool call, if that result tells all that the tool did."""
    result = owner.recording.tool_result(call, attempt.position)
    return None if result is None or (result.update is None and attempt.node in owner.tool_nodes) else result


def give_result(owner: Pass, attempt: Attempt, call: ToolCall, result: ToolResult, answer: "Answer | None") -> Any:
    """Gives a tool's recorded result. `answer` is what the tool gave, if middleware made the message of that."""
    attempt.note("tool", call.name, "inferred" if answer and answer["inferred"] else "recording")
    result.used = True
    attempt.undo.append(lambda: setattr(result, "used", False))
    message = result.message.model_copy(update={"tool_call_id": call.id}, deep=True)
    if result.message.tool_call_id != call.id:
        message.id = None
    if answer:
        attempt.given.append((call, answer))
        message.content = answer["value"] if answer["inferred"] and type(answer["value"]) is str else message.content
    if attempt.node in owner.tool_nodes and len(result.position) == len(attempt.position) - 1:
        return _hand_over(owner, result, message)
    if not result.update or attempt.node not in owner.tool_nodes:
        return message
    return Command(update={key: [message] if _holds(v, result.message) else v for key, v in result.update.items()})


def _hand_over(owner: Pass, result: ToolResult, message: ToolMessage) -> Any:
    """Sends a result to the parent graph, as the tool did if the task around this one wrote the result."""
    writes = owner.recording.writes(owner.recording.tasks[result.position])
    update = {key: value for key, value in writes if not key.startswith(("branch:", "join:", "__"))}
    goto = [key.removeprefix("branch:to:") for key, _ in writes if key.startswith("branch:to:")]
    for key, value in update.items():
        if any(getattr(item, "tool_call_id", None) == result.message.tool_call_id for item in messages_in(value)):
            alone = len(list(messages_in(value))) == 1
            update[key] = [*([] if alone else get_config()["configurable"]["__pregel_read"](key, False)), message]
    return Command(graph=Command.PARENT, goto=goto, update=update)


def _holds(value: Any, message: ToolMessage) -> bool:
    return value is message or (isinstance(value, list) and len(value) == 1 and value[0] is message)
