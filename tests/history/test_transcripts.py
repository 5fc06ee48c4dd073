"""However a thread was run and trimmed, each message is listed once, and each reply's tokens are counted once."""

from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph

from agentdebug.masking import mask
from checkpoints.doctor.case import Case
from checkpoints.history.messages import text_of
from checkpoints.history.usage import model_calls
from tests.support.chats import Chats, reply, scripted
from tests.support.stores import store_at

WAYS = {
    "append": lambda message: lambda _: {"messages": [message]},
    "return the whole list": lambda message: lambda state: {"messages": [*state["messages"], message]},
    "trim": lambda message: (
        lambda state: {"messages": [*(RemoveMessage(m.id) for m in state["messages"][:-1]), message]}
    ),
    "subgraph": lambda message: scripted([message]).compile(),
}


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(list(WAYS)), st.sampled_from(["Yes.", "No."])), min_size=1, max_size=5),
    st.sampled_from(["sync", "async", "exit"]),
)
def test_each_message_and_token_counts_once(tmp_path_factory, turns, durability):
    chats = Chats(tmp_path_factory.mktemp("chats"))
    for number, (way, text) in enumerate(turns):
        node = WAYS[way](reply(text, tokens=(2**number, 1)))
        builder = StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent")
        chats.run(builder, {"messages": ["Is it?"]}, durability=durability)
    with store_at(chats.url).read() as reader:
        case = Case(reader, "t", mask)
        said = [text_of(arrival.message) for arrival in case.transcripts[0].arrivals]
        tokens = sorted(call.usage.input_tokens for call in model_calls(case.all_transcripts))
    assert said == [part for _, text in turns for part in ("Is it?", text)]
    assert tokens == [2**number for number in range(len(turns))]
