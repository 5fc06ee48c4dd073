from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage

from checkpoints.history.diffs import apply, diff
from checkpoints.history.paths import MISSING, format_path, lookup, parse_path
from checkpoints.history.queries.blame import blame
from checkpoints.history.reader import Reader
from checkpoints.history.storage.decoder import Decoder
from checkpoints.history.storage.rows import Ref, StoredCheckpoint, StoredRows
from checkpoints.history.values import canonical, same
from checkpoints.sources.base.in_memory import MemoryRows
from tests.history.strategies import natives, plain, small, stored


def settled(value):
    """Returns the value with each map's entries in a fixed order, since their order means nothing."""
    if isinstance(value, list):
        return [settled(item) for item in value]
    if not isinstance(value, dict):
        return value
    parts = {key: settled(part) for key, part in value.items()}
    return {"$map": sorted(parts["$map"], key=canonical)} if "$map" in parts else parts


def thread_of(states):
    rows, refs = StoredRows(), [Ref("t", "", f"{n:03}") for n in range(len(states))]
    for n, state in enumerate(states):
        blob = stored({"v": 4, "channel_values": state, "channel_versions": dict.fromkeys(state, n)})
        rows.checkpoints.append(
            StoredCheckpoint("", refs[n].id, refs[n - 1].id if n else None, "{}", blob.type, blob.data)
        )
    return Reader(MemoryRows("t", "whole", rows, Decoder()), Decoder()), refs


@settings(max_examples=500)
@given(plain, plain)
def test_a_diff_applied_to_its_left_side_gives_its_right_side(left, right):
    assert same(settled(apply(left, diff(left, right))), settled(right))
    assert list(diff(left, left)) == []


@settings(max_examples=300)
@given(st.lists(natives, max_size=6), st.data())
def test_so_does_the_diff_that_skips_equal_bytes(items, data):
    shuffled = data.draw(st.lists(st.sampled_from(items) | natives if items else natives, max_size=6))
    reader, (old, new) = thread_of([{"a": items, "gone": 1}, {"a": shuffled, "b": items}])
    changed = apply(reader.states.at(old).channels, reader.states.between(old, new).changes)
    assert same(settled(changed), settled(reader.states.at(new).channels))


@given(
    st.lists(
        st.dictionaries(st.sampled_from("ab"), st.dictionaries(st.sampled_from("xy"), small)), min_size=1, max_size=30
    )
)
def test_the_history_of_a_value_is_every_step_that_changed_it(states):
    reader, refs = thread_of(states)
    values = [MISSING, *(lookup(reader.states.at(ref).channels, ("a", "x")) for ref in refs)]
    expected = [ref for ref, old, new in zip(refs, values, values[1:], strict=False) if not same(old, new)]
    assert [revision.header.ref for revision in blame(reader, refs[-1], ("a", "x"))] == expected[::-1]


def test_messages_are_matched_by_id():
    first, second, third = HumanMessage("a", id="1"), AIMessage("b", id="2"), AIMessage("c", id="3")
    reader, refs = thread_of([{"messages": [first, second]}, {"messages": [AIMessage("B", id="2"), third]}])
    assert [(change.kind, format_path(change.path)) for change in reader.states.between(*refs).changes] == [
        ("removed", "messages[0]"),
        ("changed", "messages[0].content"),
        ("added", "messages[1]"),
    ]
    assert [revision.new for revision in blame(reader, refs[1], ("messages", 0, "content"))] == ["B", "b"]


@given(st.text(), st.lists(st.text() | st.integers(-99, 99)))
def test_any_path_can_be_written_and_read_back(first, rest):
    assert parse_path(format_path((first, *rest))) == (first, *rest)
