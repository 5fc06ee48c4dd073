"""A resume that came to nothing is proposed again, in a form that is filled in as it was."""

import html
import re
from html.parser import HTMLParser

import pytest
from langgraph.types import Command

from checkpoints.history.steps import Question
from checkpoints.production.models import Resume
from checkpoints.production.resumes import answer_forms
from checkpoints.production.resumes import lifecycle as resumes
from checkpoints.production.resumes.refill import refill_from
from tests.support.orders import PROJECT, Orders
from tests.support.site import text_of


class Filled(HTMLParser):
    """What a browser would send for a page that nobody has touched."""

    def __init__(self, page):
        super().__init__()
        self.values, self._box = {}, None
        self.feed(page.text)

    def handle_starttag(self, tag, pairs):
        given = dict(pairs)
        if tag == "textarea":
            self._box, self.values[given["name"]] = given["name"], ""
        elif tag == "input" and (given.get("type") == "hidden" or "checked" in given):
            self.values[given["name"]] = given.get("value", "")

    def handle_data(self, text):
        if self._box:
            self.values[self._box] += text.removeprefix("\n")

    def handle_endtag(self, tag):
        self._box = None


@pytest.fixture
def orders(site, tmp_path):
    made = Orders(tmp_path)
    made.closures = [made.start("closure") for _ in range(2)]
    made.reviewed = made.start("reviewed", messages=["Refund me"])
    site.serve(made.url, project=str(PROJECT), allow_writes=True)
    return made


def expired(site, thread, answer, **more):
    """The resume, and the address behind its page's button."""
    (question,) = site.api("preflight", id=thread)["questions"]
    user = site.get("/repairs").wsgi_request.user
    resume = resumes.propose("default", thread, {question["id"]: answer}, "They agreed.", by=user, **more)
    Resume.objects.filter(pk=resume.pk).update(state="expired")
    link = re.search(r'href="([^"]+)">Propose it again', site.get(f"/resumes/{resume.pk}").text)[1]
    return resume, html.unescape(link)


def edit(**arguments):
    return {"decisions": [{"type": "edit", "edited_action": {"name": "refund", "args": arguments}}]}


@pytest.mark.parametrize("answer", ["yes", "two\nlines", "12", " padded ", "", "[a", "a\rb\0", 12, None, {"a": [1.0]}])
def test_the_answer_the_context_and_the_reason_come_back(site, orders, answer):
    first, url = expired(site, orders.closures[0], answer, context={"account": "acct-7"})
    assert site.client.post(url, Filled(site.client.get(url)).values).status_code == 302
    again = Resume.objects.exclude(pk=first.pk).get()
    assert (again.answers, again.context, again.reason) == (first.answers, first.context, "They agreed.")


INBOX = {"action_request": {"action": "refund", "args": {"cents": 1}}}
FIELDS = {"approved": {"type": "boolean"}, "cents": {"type": "integer"}, "note": {"type": "string"}}
VERDICT = {"type": "object", "properties": FIELDS, "required": ["approved", "cents"]}


@pytest.mark.parametrize(
    ("value", "schema", "answer", "by_choice"),
    [
        ({"options": ["approve", "deny"]}, None, "deny", True),
        ({"options": ["approve", "deny"]}, None, "ask me later", False),
        ({"options": [1, True]}, None, True, True),
        ("Well?", VERDICT, {"approved": False, "cents": 12}, True),
        ("Well?", VERDICT, {"approved": True, "cents": 12, "note": "Once"}, True),
        ("Well?", VERDICT, {"approved": True, "cents": 12, "more": 1}, False),
        ([INBOX, INBOX], None, [{"type": "ignore", "args": None}, {"type": "response", "args": "No"}], True),
        ([INBOX, INBOX], None, [{"type": "ignore", "args": None}], False),
    ],
)
def test_an_answer_that_the_form_offers_is_chosen_and_any_other_is_written_out(value, schema, answer, by_choice):
    question, shown = Question("q", value, schema), [{"id": "q", "value": value}]
    typed = refill_from(Resume(answers={"q": answer}, plan={"questions": shown}), [question], shown).typed
    assert repr(answer_forms.answer_from(answer_forms.form_for(question), typed)) == repr(answer)
    assert ("answer-q" not in typed) == by_choice


def test_an_edited_call_keeps_its_secret_without_showing_it(site, orders):
    first, url = expired(site, orders.reviewed, edit(cents=99, api_key="hunter2"))
    page = site.client.get(url)
    assert "hunter2" not in page.text
    site.client.post(url, Filled(page).values)
    assert Resume.objects.exclude(pk=first.pk).get().answers == first.answers


@pytest.mark.parametrize(
    ("answer", "context"),
    [
        ({"password": "correct-horse-9"}, None),
        ("Use password=correct-horse-9 for it", None),
        ({"password=correct-horse-9": 1}, None),
        ("yes", {"api_key": "correct-horse-9"}),
        (edit(cents=99, api_key="correct-horse-9"), None),  # the form's own blank would send the call's old key
        ({"decisions": [{"type": "reject", "message": "password=correct-horse-9 is wrong"}]}, None),
    ],
)
def test_a_secret_that_was_typed_has_to_be_typed_again(site, orders, answer, context):
    _, url = expired(site, orders.reviewed if "decisions" in answer else orders.closures[0], answer, context=context)
    page = site.client.get(url)
    assert "correct-horse-9" not in page.text
    assert "Write out each masked value" in text_of(page)
    refused = site.client.post(url, Filled(page).values)
    assert (refused.status_code, "holds a masked value" in text_of(refused), Resume.objects.count()) == (400, True, 1)
    assert "correct-horse-9" not in refused.text


def test_a_secret_of_the_thread_that_an_answer_repeats_is_not_shown(site, orders):
    _, url = expired(site, orders.reviewed, {"decisions": [{"type": "reject", "message": "Not with hunter2"}]})
    page = site.client.get(url).text
    assert ("Not with [masked]" in page, "hunter2" in page) == (True, False)


def test_the_api_takes_no_masked_context_either(site, orders):
    first, _ = expired(site, orders.closures[0], "yes", context={"api_key": "correct-horse-9"})
    shown = site.get(f"/api/v1/resumes/{first.pk}").json()
    sent = {name: shown[name] for name in ("source", "thread_id", "answers", "context")}
    refused = site.client.post("/api/v1/resumes", sent, content_type="application/json")
    assert (refused.status_code, "holds a masked value" in refused.text) == (400, True)


def test_an_answer_is_not_offered_to_the_next_question_which_has_the_same_id(site, orders):
    _, url = expired(site, orders.closures[0], "yes, export it")
    orders.invoke(orders.closures[0], Command(resume="no"))
    page = site.client.get(url)
    assert ("Erase the account?" in page.text, "yes, export it" in page.text) == (True, False)
    assert "no longer asks" in text_of(page)


def test_nor_to_another_thread(site, orders):
    first, _ = expired(site, orders.closures[0], "yes", context={"account": "acct-7"})
    site.get("/resumes/new", 404, source="default", id=orders.closures[1], like=first.pk)
