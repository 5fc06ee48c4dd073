"""The forms of the inbox, the thread list, the debugger and the editor."""

import pytest
from django.http import QueryDict

from agentdebug.access import audit
from agentdebug.core.errors import BadInput
from checkpoints.threads.forms import EditorRowsForm
from checkpoints.threads.models import Group
from tests.support.orders import Orders
from tests.support.site import text_of
from tests.support.stores import FIXTURES, copy_of


@pytest.fixture
def served(site, tmp_path):
    site.serve(copy_of(FIXTURES / "incidents/router-raised", tmp_path))
    return site


def test_a_refused_filter_is_marked_and_keeps_what_was_typed(served):
    page = served.get("/sources/default/threads", 400, q="refund", since="yesterday", metadata=["a=b", "acme"])
    assert page.context["form"].errors.keys() == {"since", "metadata"}
    for part in ('value="refund"', 'value="yesterday"', 'value="a=b"', 'value="acme"', 'id="id_since_error"'):
        assert part in page.content.decode()
    for name, words in {"status": "one of: failed", "group": "whole number", "after": "the page before"}.items():
        assert words in text_of(served.get("/sources/default/threads", 400, **{name: "x"}))


def test_a_group_is_muted_only_by_a_post_that_says_so(served):
    group = Group.objects.first()

    def post(**typed):
        status = served.client.post(f"/groups/{group.pk}/mute", typed).status_code
        return status, Group.objects.get(pk=group.pk).muted_at_count is not None

    assert [post(action="mute"), post(), post(action="unmute")] == [(302, True), (400, True), (302, False)]


def test_the_debugger_says_what_is_wrong_with_its_address(served):
    thread = served.api("threads")["threads"][0]["thread_id"]
    assert "names no thread" in text_of(served.get("/sources/default/thread", 400))
    assert "The tab must be one of" in served.thread(thread, expect=400, tab="x")
    assert "offset" in served.thread(thread, expect=400, offset="-1")


def test_a_value_is_revealed_only_by_a_post_that_names_it(site, tmp_path):
    orders = Orders(tmp_path)
    thread = orders.start("checkout", cents=0, customer={"password": "hunter2"})
    site.serve(orders.url)
    here = site.get("/sources/default/reveal", id=thread).context["here"]
    refusals = [({"number": 0}, 400), ({"action": "reveal"}, 400), ({"action": "reveal", "number": 99}, 409)]
    for typed, status in refusals:
        page = site.client.post(here, {**typed, "reason": "Ticket 7"})
        assert (page.status_code, b"hunter2" in page.content, b"Ticket 7" in page.content) == (status, False, True)
    assert audit.entries("thread.revealed") == []
    assert "hunter2" in text_of(site.client.post(here, {"action": "reveal", "number": 0, "reason": "Ticket 7"}))
    assert [entry["reason"] for entry in audit.entries("thread.revealed")] == ["Ticket 7"]


def test_the_editor_skips_empty_rows_and_refuses_a_value_without_a_path():
    assert EditorRowsForm(QueryDict("path=+cents&value=5&path=&value=")).checked()["value"] == {"cents": 5}
    refused = EditorRowsForm(QueryDict("path=&value=5"))
    with pytest.raises(BadInput, match="Give the path"):
        refused.checked()
    assert refused.rows() == [("", "5")]
