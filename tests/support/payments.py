"""A payment provider on loopback, and agents that pay it from processes which can be killed."""

import json
import multiprocessing
import operator
import os
import signal
import threading
import time
import urllib.request
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from agentdebug.sdk import Held, Ledger, current_operation_id
from tests.support.orders import saver_at

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])
FINISHED, HELD, KILLED = 0, 3, -signal.SIGKILL
POINTS = ("before", "after", "recorded")
RETRY = RetryPolicy(retry_on=TimeoutError, initial_interval=0.01, jitter=False)


@contextmanager
def provider():
    """Its URL, and the keys that each thread was charged under."""
    book, lock = {}, threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                keys = book.setdefault(asked["thread"], [])
                if self.path == "/charge" and not (asked["honour"] and asked["key"] in keys):
                    keys.append(asked["key"])
                receipt = f"ch_{keys.index(asked['key'])}" if asked["key"] in keys else None
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(receipt).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # its clients are killed
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", book
        server.shutdown()


class State(TypedDict, total=False):
    note: str
    turns: int
    receipts: Annotated[list, operator.add]


class Model(BaseChatModel):
    memo: str
    calls: int = 1

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, *_, **__):
        return self

    def _generate(self, messages, *_, **__):
        calls = [{"name": "pay", "args": {"memo": self.memo}, "id": uuid.uuid4().hex} for _ in range(self.calls)]
        reply = AIMessage("", tool_calls=calls) if messages[-1].type == "human" else AIMessage("Paid.")
        return ChatResult(generations=[ChatGeneration(message=reply)])


def chain(*nodes, **options):
    builder = StateGraph(State)
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node, **options).add_edge(f"n{number - 1}" if number else START, f"n{number}")
    return builder


def shapes(pay, agent):
    failed = []

    def once(state):
        return {"receipts": [pay("rent")]}

    def fail_once():
        if not failed:
            failed.append(True)
            raise TimeoutError

    def then_fail(state):
        return [once(state), fail_once()][0]

    def then_ask(state):
        return [once(state), interrupt("Go on?")][0]

    def loop():
        builder = chain(lambda state: {**once(state), "turns": state.get("turns", 0) + 1})
        return builder.add_conditional_edges("n0", lambda state: "n0" if state["turns"] < 3 else END)

    def fan(node, times):
        builder = StateGraph(State).add_node("each", node)
        return builder.add_conditional_edges(START, lambda _: [Send("each", {"turns": 0}) for _ in range(times)])

    def note(state):
        return {"note": "ready"}

    def around(inner):
        return lambda state: {"receipts": inner.invoke({"turns": 0})["receipts"]}

    def functional(saver):
        paying = task(name="paying")(lambda: pay("rent"))
        return entrypoint(saver, retry_policy=RETRY)(lambda state: [paying().result(), fail_once()][0])

    single = chain(once).compile()
    return {
        "once": lambda saver: chain(note, once).compile(saver),
        "retry": lambda saver: chain(then_fail, retry_policy=RETRY).compile(saver),
        "ask": lambda saver: chain(note, then_ask).compile(saver),
        "inner ask": lambda saver: chain(note, chain(then_ask).compile()).compile(saver),
        "loop": lambda saver: loop().compile(saver),
        "send": lambda saver: fan(once, 3).compile(saver),
        "twice": lambda saver: chain(lambda state: {"receipts": [pay("rent"), pay("rent")]}).compile(saver),
        "send loop": lambda saver: fan(around(loop().compile()), 2).compile(saver),
        "inner retry": lambda saver: chain(lambda s: [around(single)(s), fail_once()][0], retry_policy=RETRY).compile(
            saver
        ),
        "inner twice": lambda saver: chain(lambda s: [around(single)(s), around(single)(s)][1]).compile(saver),
        "task retry": functional,
        "agent": lambda saver: agent(saver, 1),
        "agent twice": lambda saver: agent(saver, 2),
    }


@dataclass(frozen=True)
class Life:
    """One process of an agent."""

    url: str
    provider: str
    thread: str
    shape: str
    support: str = "keys"  # what the provider has: keys, lookup or neither. `unguarded` has no ledger.
    durability: str = "sync"
    kill: tuple[str, int] | None = None
    signal: int = signal.SIGKILL
    memo: str = "rent"
    action: str = "go on"
    key: str | None = None

    def start(self, **changes):
        process = PROCESSES.Process(target=replace(self, **changes)._live)
        process.start()
        return process

    def run(self, action="go on", **changes):
        process = self.start(action=action, **changes)
        process.join()
        return process.exitcode

    def _post(self, path, key):
        body = json.dumps({"thread": self.thread, "key": key, "honour": self.support == "keys"}).encode()
        with urllib.request.urlopen(self.provider + path, body) as response:
            return json.load(response)

    def _live(self):
        reached = []

        def reach(point):
            reached.append(point)
            if self.kill == (point, reached.count(point)):
                os.kill(os.getpid(), self.signal)

        def charge(memo):
            reach("before")
            receipt = self._post("/charge", current_operation_id())
            reach("after")
            return receipt

        lookup = (lambda operation_id: self._post("/lookup", operation_id)) if self.support == "lookup" else None
        ledger, options = Ledger(self.url), {"idempotent": self.support == "keys", "lookup": lookup, "key": self.key}
        guarded = charge if self.support == "unguarded" else ledger.operation(**options)(charge)

        def pay(memo):
            return [guarded(memo), reach("recorded")][0]

        def agent(saver, calls):
            paying = tool("pay", description="Pay.")(lambda memo: charge(memo))
            middleware = [ledger.middleware("pay", **options)]
            return create_agent(Model(memo=self.memo, calls=calls), [paying], middleware=middleware, checkpointer=saver)

        with saver_at(self.url) as saver:
            if self.durability == "async":
                put = saver.put
                saver.put = lambda *arguments: time.sleep(0.02) or put(*arguments)
            try:
                self._act(shapes(pay, agent)[self.shape](saver))
            except Held:
                os._exit(HELD)

    def _act(self, graph):
        config = {"configurable": {"thread_id": self.thread}}
        history = list(graph.get_state_history(config))
        opening = {"messages": [("user", "Pay the rent.")]} if "agent" in self.shape else {"turns": 0}
        value = None if history else opening
        match self.action.split():
            case ["answer"]:
                value = Command(resume=True)
            case ["answer", "at", "head"]:
                value, config = Command(resume=True), history[0].config
            case ["edit"]:
                graph.update_state(config, {"note": "edited"}, as_node="n0")
            case ["replay", step]:
                config = next(state.config for state in reversed(history) if state.metadata["step"] == int(step))
            case ["again"]:
                value = opening
        graph.invoke(value, config, durability=self.durability)
