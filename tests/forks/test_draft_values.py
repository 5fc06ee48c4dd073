"""The boxes of the edit dialog, a draft's list of changes, and the other places of a changed value."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.core.errors import BadInput
from agentdebug.masking import mask
from checkpoints.forks.drafts import change_lists, elsewhere
from checkpoints.forks.drafts.boxes import boxes_of, filled
from checkpoints.forks.drafts.masked_text import restored
from checkpoints.history.diffs import Change, apply, diff
from checkpoints.history.paths import format_path, lookup
from checkpoints.history.values import leaves, same

PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
KEYS = st.sampled_from(["a", "b", "c"])
VALUES = st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner), max_leaves=8)
SMALL = st.recursive(
    st.integers(0, 3), lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner), max_leaves=9
)
STATES = st.dictionaries(KEYS, SMALL)


def as_a_browser_sends(text):
    return text.replace("\n", "\r\n")


def retyped(value, *texts, **options):
    return filled(value, boxes_of(value, "it", **options), [as_a_browser_sends(text) for text in texts])


@given(VALUES, st.booleans())
def test_boxes_that_are_left_alone_change_nothing(value, as_json):
    for shown in (value, {"$message": "ai", "content": "", "tool_calls": [{"name": "t", "args": {"x": value}}]}):
        boxes = boxes_of(shown, "it", as_json=as_json)
        assert same(filled(shown, boxes, [as_a_browser_sends(box.text) for box in boxes]), shown)


@pytest.mark.parametrize(
    ("old", "typed", "new"),
    [
        ("a", '"quoted"', '"quoted"'),
        ("a", "42", "42"),
        ("a", "\n two\nlines ", "\n two\nlines "),
        ("a\r\nb", "a\nc", "a\r\nc"),
        (420000, " 4200 ", 4200),
        (1, str(2**70), 2**70),
        (1.5, "2", 2.0),
        (True, "false", False),
        (None, "late", "late"),
        ({"$decimal": "4200.00"}, "42.00", {"$decimal": "42.00"}),
        ({"$enum": "Tier", "value": "gold"}, "silver", {"$enum": "Tier", "value": "silver"}),
        ({"$masked": True}, "another", "another"),
        ("a\0b", '"a\\u0000c"', "a\0c"),
    ],
)
def test_a_value_keeps_its_type(old, typed, new):
    assert same(retyped(old, typed), new)


@pytest.mark.parametrize("typed", ["42,00", "4 200", "", "1e999", "NaN", "042"])
def test_a_number_that_is_not_clear_is_refused(typed):
    with pytest.raises(BadInput, match="is a number"):
        retyped(420000, typed)


def test_a_message_has_a_box_for_its_text_and_for_each_argument():
    call = {"id": "1", "function": {"name": "pay", "arguments": '{"cents": 5, "to": {"iban": "X"}}'}}
    message = {"role": "assistant", "content": [{"type": "text", "text": "Paying."}], "tool_calls": [call]}
    assert [box.label for box in boxes_of(message, "it")] == ["Text", "pay: cents", "pay: to.iban"]
    edited = retyped(message, "Paid.", "7", "X")
    assert edited["content"] == [{"type": "text", "text": "Paid."}]
    assert json.loads(edited["tool_calls"][0]["function"]["arguments"]) == {"cents": 7, "to": {"iban": "X"}}


@given(STATES, STATES, st.data())
def test_undoing_the_changes_one_by_one_in_any_order_gives_the_state_back(old, new, data):
    changes = list(diff(old, new))
    assert change_lists.fit(changes, old, old)
    while changes:
        changes = change_lists.without(old, changes, data.draw(st.integers(0, len(changes) - 1)))
        # Each change that is left still replaces what it replaced before.
        found = change_lists.with_old_values(old, changes)
        assert all(same(change.old, kept.old) for change, kept in zip(found, changes, strict=True))


@given(STATES, STATES)
def test_a_value_is_found_where_the_changes_have_moved_it(old, new):
    changes = list(diff(old, new))
    rewritten = any(change.kind == "changed" for change in changes)
    for path, value in leaves(old):
        now = change_lists.moved(path, old, changes)
        assert now is None or rewritten or same(lookup(apply(old, changes), now), value)


def test_an_edit_does_not_fit_another_message_with_the_same_text():
    def said(*ids):
        return {"messages": [{"$message": "human", "id": id_, "content": "yes"} for id_ in ids]}

    edit = [Change("changed", ("messages", 0, "content"), new="no")]
    assert change_lists.fit(edit, said("1"), said("1", "2"))
    assert not change_lists.fit(edit, said("1"), said("2"))


def test_a_text_is_edited_around_its_secrets_unless_that_would_uncover_one():
    real = "Use password: hunter2 and api_key=abc12345 for A-1"
    shown = mask(real)
    assert restored(real, shown.replace("A-1", "A-2"), ()) == real.replace("A-1", "A-2")
    for typed in (shown.replace("password:", "word"), shown.partition(" and")[0]):
        assert restored(real, typed, ()) == typed


def offered(state, path, new):
    change = Change("changed", path, lookup(state, path), new)
    return {format_path(offer.path): offer.new for offer in elsewhere.offers(apply(state, [change]), [change])}


def test_the_old_value_is_offered_wherever_it_stands_whole():
    state = {"cents": 4200, "call": {"amount": 4200}, "log": ["Paid 4200.", "id 14200", "4200.50", "A-4200"], "n": 42}
    assert offered(state, ("cents",), 42) == {"call.amount": 42, "log[0]": "Paid 42."}
    state = {"ask": "Refund A-1041, please", "order": "A-1041", "other": "A-10412"}
    assert offered(state, ("ask",), "Refund A-1014, please") == {"order": "A-1014"}
    state = {"count": 1, "retries": 1, "cart": {"count": 1}, "ok": True}
    assert offered(state, ("count",), 2) == {"cart.count": 2}


def test_no_offer_tells_what_a_secret_holds():
    assert offered({"guess": "abc-123", "password": "abc-123"}, ("guess",), "x-1") == {}
