"""A few threads, and what each filter of the list must find among them."""

from contextlib import suppress

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from tests.support.chats import exchange, reply

OURS, THREADS = "suite=lists", 6
UUID = "550e8400-e29b-41d4-a716-446655440000"
FILTERS = [
    ({"node": "decide"}, "nested"),
    ({"node": "policy > decide"}, "nested"),
    ({"node": "Policy"}, "nested"),
    ({"node": "POLICY>Decide"}, "nested"),
    ({"node": "policy > audit"}, "nested"),
    ({"node": "decide > policy"}, ""),
    ({"node": "legal"}, "support-1031"),
    ({"node": "finance"}, "support-1031"),
    ({"node": "greet"}, ""),
    ({"ran": "Greet"}, "support-1031"),
    ({"ran": "Policy>decide"}, "nested"),
    ({"tool": "Issue_Refund", "argument": "order=A-17"}, "support-1030"),
    ({"q": "support-103"}, "support-1030 support-1031"),
    ({"q": "Support-10"}, "acme:support-1040 support-1030 support-1031"),
    ({"q": "support-103 muller"}, "support-1030"),
    ({"q": '"support-103"'}, ""),
    ({"q": "550e84"}, UUID),
    ({"q": "4466"}, ""),
    ({"q": "---"}, "---"),
    ({"q": "A-17"}, "support-1030"),
    ({"q": "A-17*"}, "acme:support-1040 support-1030"),
    ({"q": "vera@exam"}, UUID),
    ({"q": "muller"}, "acme:support-1040 support-1030"),
    ({"q": "MÜLLER"}, "acme:support-1040 support-1030"),
    ({"q": '"frau muller"'}, "support-1030"),
    ({"q": "soren lodz strasse"}, UUID),
    ({"q": "ガス"}, "---"),
    ({"q": "カス"}, ""),
]


def _asking(*nodes, after=START):
    builder = StateGraph(MessagesState)
    for node in nodes:
        builder.add_node(node, lambda _: interrupt("May I?")).add_edge(after, node)
    return builder


def write(chats):
    ours = {"metadata": {"suite": "lists", "graph_id": "Desk"}}
    refund = exchange("issue_refund", order="A-17")
    chats.turn("Frau Müller wants her money", *refund, reply(), thread="support-1030", **ours)
    chats.turn("Herr Mu\u0308ller asks about A-170", reply(), thread="acme:support-1040", **ours)
    chats.turn("Søren, Łódź, Straße 1, vera@example.org", reply(), thread=UUID, **ours)
    chats.turn("ガス", reply(), thread="---", **ours)
    both = _asking("legal", "finance", after="greet").add_node("greet", lambda _: {}).add_edge(START, "greet")
    chats.run(both, {"messages": ["Sign this"]}, thread="support-1031", **ours)
    inner = _asking("audit").add_node("decide", lambda _: {}["currency"]).add_edge(START, "decide")
    outer = StateGraph(MessagesState).add_node("policy", inner.compile()).add_edge(START, "policy")
    with suppress(KeyError):
        chats.run(outer, {"messages": ["Decide"]}, thread="nested", **ours)
