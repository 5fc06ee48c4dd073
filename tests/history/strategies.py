"""Hypothesis strategies for the values that agents keep in their state."""

from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Blob

# Few names, so that two values often share some.
names = st.sampled_from(["a", "b", "id", "$message", "$map", "x.y", "", 'q"', "é"])
small = st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from([1.0, float("nan")]) | names
messages = st.builds(
    lambda kind, id_, text: kind(text, id=id_), st.sampled_from([AIMessage, HumanMessage]), st.none() | names, names
)
leaves = small | messages | st.binary(max_size=2) | st.dates() | st.frozensets(st.integers(0, 2))
natives = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(names | st.integers(0, 1), inner, max_size=4),
    max_leaves=20,
)


def stored(native):
    return Blob(*JsonPlusSerializer().dumps_typed(native))


plain = natives.map(lambda native: Decoder().value(stored(native)))
