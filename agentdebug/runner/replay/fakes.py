"""What the operator wrote, in the shape that the caller expects."""

import builtins
import json
import uuid
from collections import Counter
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage

from ..graphs.objects import revive
from ..wire import Frame
from .recording import digest


class Fakes:
    def __init__(self, fakes: Frame, used: dict[str, int]) -> None:
        self._fakes, self._used = fakes, Counter(used)

    def take(self, tool: str, arguments: Any) -> "tuple[str, Any] | None":
        """The rule that answers this call, and its fake. A sequence that has run out answers nothing."""
        if tool not in self._fakes:
            return None
        fake = self._fakes[tool]
        for number, case in enumerate(fake["$cases"] if _is(fake, "$cases") else [{"when": {}, "then": fake}]):
            rule = f"{tool}#{number}"
            turns = case["then"]["$sequence"] if _is(case["then"], "$sequence") else None
            if _matches(case["when"], arguments) and (turns is None or self._used[rule] < len(turns)):
                self._used[rule] += 1
                return rule, case["then"] if turns is None else turns[self._used[rule] - 1]
        return None


def _is(fake: Any, form: str) -> bool:
    return isinstance(fake, dict) and form in fake


def _matches(wanted: Frame, arguments: Any) -> bool:
    given = arguments if isinstance(arguments, dict) else {}
    return all(name in given and digest(given[name]) == digest(revive(value)) for name, value in wanted.items())


def tool_result(name: str, fake: Any, call_id: str | None) -> Any:
    if _is(fake, "$raise"):
        # A retry policy goes by the class.
        named, colon, text = str(fake["$raise"]).partition(":")
        kind = getattr(builtins, named, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            raise kind(text.strip()) if colon else kind()
        raise RuntimeError(fake["$raise"])
    if call_id is None:
        return revive(fake)
    return ToolMessage(fake if isinstance(fake, str) else json.dumps(fake), tool_call_id=call_id, name=name)


def reply_parts(answer: Any) -> tuple[Any, list[Frame]]:
    """The content and the tool calls."""
    if not isinstance(answer, dict) or not answer.keys() & {"content", "tool_calls"}:
        return answer if isinstance(answer, str) else json.dumps(answer), []
    return answer.get("content", ""), [
        {"name": call["name"], "args": call.get("args", {}), "id": call.get("id") or f"call_{uuid.uuid4().hex[:16]}"}
        for call in answer.get("tool_calls", ())
    ]


def model_reply(answer: Any, options: dict[str, Any]) -> AIMessage:
    content, calls = reply_parts(answer)
    reply: AIMessage = revive({"$message": "ai", "content": content, "tool_calls": calls})
    # OpenAI's structured output reads this instead of the content.
    schema: Any = options.get("response_format")
    if hasattr(schema, "model_validate_json") and not calls:
        reply.additional_kwargs["parsed"] = schema.model_validate_json(reply.content)
    return reply
