"""People can say whether a thread went well."""

import pytest

from checkpoints.threads.models import Mark
from tests.support.chats import reply

KEY = "sk-proj-Zm9vYmFyYmF6cXV4MTIzNDU2Nzg5MGFiY2RlZg"


@pytest.fixture
def mark(chats, site):
    site.serve(chats.turn("When do you open?", reply("Never.")).url)

    def mark(verdict, comment="", thread="t", expect=201):
        body = {"verdict": verdict, "comment": comment}
        response = site.client.post(f"/api/v1/sources/default/marks?id={thread}", body, "application/json")
        assert response.status_code == expect, response.content
        site.serve(chats.url)
        return response.json()

    return mark


def in_inbox(site):
    return [group["message"] for group in site.get("/api/v1/inbox").json()["groups"]]


def test_a_wrong_thread_is_in_the_inbox_until_a_later_mark_says_otherwise(mark, site):
    mark("wrong", "We open at nine.")
    assert in_inbox(site) == ["Someone marked the thread as wrong: “We open at nine.”"]
    mark("good")
    assert (in_inbox(site), [row["mark"] for row in site.api("threads", mark="good")["threads"]]) == ([], ["good"])
    mark("none")
    assert site.api("threads", mark="good")["threads"] == []
    assert [found["verdict"] for found in site.api("marks", id="t")] == ["none", "good", "wrong"]


def test_a_comment_is_masked_before_it_is_stored_and_stays_text(mark, site):
    form = {"action": "wrong", "comment": f"<img src=x> It showed {KEY}"}
    page = site.client.post("/sources/default/mark?id=t", form, follow=True).content.decode()
    assert "&lt;img src=x&gt; It showed [masked]" in page
    assert Mark.objects.get().comment == "<img src=x> It showed [masked]"


def test_a_bad_mark_is_refused(mark):
    assert "2,000 characters" in mark("wrong", "x" * 2001, expect=400)["detail"]
    mark("awful", expect=422)
    mark("wrong", thread="nowhere", expect=404)
    assert not Mark.objects.exists()
