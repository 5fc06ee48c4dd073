"""Threads that real LangGraph writes from a script of messages, and what the doctor says of them."""

from itertools import count

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import END, START, MessagesState, StateGraph

from agentdebug.masking import mask
from checkpoints.doctor.case import Case
from checkpoints.doctor.diagnosis import diagnose
from tests.support.orders import saver_at
from tests.support.stores import store_at

_CALL_IDS = count()


def reply(text="Done.", model="gpt-4o", tokens=(100, 10), cached=0, calls=(), **about):
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1], "total_tokens": sum(tokens)}
    usage |= {"input_token_details": {"cache_read": cached}}
    return AIMessage(text, response_metadata={"model_name": model, **about}, usage_metadata=usage, tool_calls=[*calls])


def exchange(tool, result="ok", call_id=None, about=None, **arguments):
    """A reply that calls a tool, and the tool's result."""
    call = {"name": tool, "args": arguments, "id": call_id or f"call_{next(_CALL_IDS)}"}
    return [reply("", calls=[call], **about or {}), ToolMessage(result, name=tool, tool_call_id=call["id"])]


def scripted(messages):
    """A graph that writes one of the messages at each step: a tool's in `tools`, and any other in `model`."""
    left = list(messages)

    def write(_):
        return {"messages": [left.pop(0)]}

    def route(_):
        return END if not left else "tools" if left[0].type == "tool" else "model"

    builder = StateGraph(MessagesState).add_node("model", write).add_node("tools", write)
    for node in (START, "model", "tools"):
        builder.add_conditional_edges(node, route)
    return builder


class Chats:
    def __init__(self, folder, url=None):
        self.url = url or folder / "chats.sqlite"

    def run(self, builder, given, thread="t", metadata=None, limit=10_000, **options):
        config = {"configurable": {"thread_id": thread}, "metadata": metadata or {}, "recursion_limit": limit}
        with saver_at(self.url) as saver:
            builder.compile(saver).invoke(given, config, **{"durability": "sync", **options})
        return self

    def turn(self, request, *messages, **options):
        return self.run(scripted(messages), {"messages": [("user", request)]}, **options)

    def findings(self, thread="t"):
        with store_at(self.url).read() as reader:
            return diagnose(Case(reader, thread, mask))

    def verdicts(self, thread="t"):
        return [f"{finding.severity} {finding.check}" for finding in self.findings(thread)]
