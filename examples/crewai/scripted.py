"""A model that needs no key. It calls the refund tool with the amount that it was told, and then repeats the result."""

import json
import re

from crewai.events.types.llm_events import LLMCallType
from crewai.llms.base_llm import BaseLLM, llm_call_context


class ScriptedModel(BaseLLM):
    def call(self, messages, tools=None, from_task=None, from_agent=None, **_):
        about = {"from_task": from_task, "from_agent": from_agent}
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if results:
            reply, kind = f"Done. {results[-1]}", LLMCallType.LLM_CALL
        else:
            cents, order = re.search(r"(\d+) cents of order ([\w-]+)", messages[-1]["content"]).groups()
            function = {"name": "issue_refund", "arguments": json.dumps({"order": order, "cents": int(cents)})}
            reply, kind = [{"id": "call_1", "type": "function", "function": function}], LLMCallType.TOOL_CALL
        with llm_call_context():  # these events are what a checkpoint keeps of the call
            self._emit_call_started_event(messages, tools, **about)
            self._emit_call_completed_event(reply, kind, messages=messages, **about)
        return reply

    def supports_function_calling(self):
        return True
