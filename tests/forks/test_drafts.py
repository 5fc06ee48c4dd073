"""Drafts, driven by the links and buttons that the debugger shows, and run by real forks."""

import html
import re
from datetime import timedelta

import pytest
from django.utils import timezone

from checkpoints.forks import lifecycle as forks
from checkpoints.forks.erasure import copies_of, erase_forks
from checkpoints.forks.models import Draft, Fork
from checkpoints.production.models import Repair
from tests.support.models import calls
from tests.support.site import text_of

TRAY = "/drafts?source=default&id=t"
HTMX = {"HTTP_HX_REQUEST": "true", "HTTP_HX_TARGET": "editing"}
PAY = '''
    from langchain.agents import create_agent

    @tool
    def pay(order: str, cents: int) -> str:
        """Pays."""
        return f"Paid {cents}, receipt {effect()}."

    graph = create_agent(chat(), [pay])
'''
STEPS = """
    def price(state):
        return {"result": {"cents": 4200, "password": "hunter2-hunter2", "items": ["a", "b", "c"]}}

    def tell(state):
        return {"text": f"It costs {state['result']['cents']}."}

    graph = chain(price, tell)
"""


class Desk:
    """An operator at the debugger of the thread `t`."""

    def __init__(self, site, workshop):
        self.site, self.client, self.workshop = site, site.client, workshop
        workshop.source  # noqa: B018

    def links(self, label, source="default", id="t", **query):
        page = self.site.get(f"/sources/{source}/thread", id=id, **query).text
        found = re.findall(r'<a class="edit" href="([^"]*)"(?: aria-label="([^"]*)")?>([^<]*)</a>', page)
        return [html.unescape(url) for url, name, text in found if (name or text) == label]

    def edit(self, url, *texts, action="save", expect=200, **ticked):
        response = self.client.post(url, {"action": action, "box": texts, **ticked}, **HTMX)
        assert response.status_code == expect, text_of(response)
        return text_of(response)

    def value(self, path, at, *texts, **options):
        return self.edit(f"/drafts/edit?source=default&id=t&at={at}&path={path}", *texts, **options)

    def press(self, action, **fields):
        tray = self.client.get(TRAY).text
        first = re.search(r'<option value="([^"]*)"', tray)
        revision = re.search(r'name="revision" value="([^"]*)"', tray)[1]
        return self.client.post(
            TRAY, {"action": action, "revision": revision, "at": first[1] if first else "", **fields}
        )

    def run(self):
        made = self.press("run")
        assert made.status_code == 302, text_of(made)
        return self.workshop._ran(made.url.rpartition("=")[2])

    def page_of(self, fork, **query):
        return text_of(self.site.get("/sources/sandbox/thread", id=fork["id"], **query))


@pytest.fixture
def paid(site, workshop):
    replies = [calls("pay", order="B-42", cents=420000), "It is paid."]
    return Desk(site, workshop.write(PAY).record({"messages": [("user", "Refund B-42")]}, replies=replies))


@pytest.fixture
def priced(site, workshop):
    return Desk(site, workshop.write(STEPS).record())


def test_an_edited_argument_reaches_a_tool_that_is_due_by_send(paid):
    (link,) = paid.links("Edit the arguments of pay", tab="conversation")
    tray = paid.edit(link, "B-42", "4200")
    assert "messages[1].tool_calls[0].args.cents Undo − 420000 + 4200" in tray
    assert "The old value also stands in 1 other place. messages[2].content" in tray
    fork = paid.run()  # from the step that made the call, as nothing is left to run at the end
    assert [(ask["name"], ask["request"]) for ask in fork["asks"]] == [("pay", {"order": "B-42", "cents": 4200})]
    page = paid.page_of(fork, filter="edits")
    assert "model edited → tools first difference messages[1].tool_calls[0].args.cents = 4200" in page
    assert "No such step" not in page


@pytest.mark.full
def test_removing_a_call_that_is_due_is_refused(paid):
    paid.value("messages[1].tool_calls[0]", 1, action="remove")
    assert "would still be made" in paid.run()["message"]


@pytest.mark.full
def test_a_fake_starts_from_the_recorded_result_and_runs_the_call_again(paid):
    (link,) = paid.links("Fake this", tab="conversation")
    assert "Paid 420000, receipt r-1.</textarea>" in paid.client.get(link).text
    paid.edit(link, '{"declined": true')
    fork = paid.run()
    assert fork["values"]["messages"][-1]["content"] == '{"declined": true'
    assert (fork["unused_fakes"], [ask["kind"] for ask in fork["asks"]]) == ([], ["model"])
    assert "tools → model first difference" in paid.page_of(fork)


def test_a_written_reply_is_given_to_the_node_which_routes_by_it(paid):
    first, _ = paid.links("Answer differently", tab="conversation")
    paid.edit(first, "Which order?", "B-42", "420000", no_calls="on")
    fork = paid.run()
    assert (fork["state"], [m["content"] for m in fork["values"]["messages"]]) == (
        "finished",
        ["Refund B-42", "Which order?"],
    )
    assert "never used" not in paid.page_of(fork)


@pytest.mark.full
def test_a_reply_is_written_through_the_api(paid):
    def post(path):
        body = {"source": "default", "thread_id": "t", "replies": {path: "Not paid."}}
        return paid.client.post("/api/v1/forks", body, "application/json")

    assert "is no reply of a model" in post("messages[0]").text
    fork = paid.workshop._ran(post("messages[-1]").json()["id"])
    assert fork["values"]["messages"][-1]["content"] == "Not paid."
    assert [(reply["step"], reply["used"]) for reply in fork["replies"]] == [(3, True)]


@pytest.mark.full
def test_a_written_reply_follows_an_edited_message_and_is_exported(paid):
    paid.edit(paid.links("Answer differently", tab="conversation")[1], "Done.")
    paid.edit(paid.links("Edit this result", tab="conversation")[0], "Paid 1.")
    fork = paid.run()
    assert [message["content"] for message in fork["values"]["messages"][2:]] == ["Paid 1.", "Done."]
    assert paid.workshop.export(fork)() == []


def test_a_draft_gathers_edits_and_keeps_secrets(priced):
    priced.value("result.cents", 2, "42")
    assert "It costs 42." in text_of(priced.client.get(TRAY))
    priced.press("also 0")
    priced.value("result.items[0]", 2, action="remove")
    priced.value("result.items[2]", 2, "z")
    shown = priced.client.get("/drafts/edit?source=default&id=t&at=2&path=result")
    assert ("hunter2" in shown.text, "&quot;cents&quot;: 42," in shown.text) == (False, True)
    typed = '{"cent": 7, "password": {"$masked": true}, "items": ["b", "z"]}'
    refused = priced.value("result", 2, typed, expect=400)
    assert ("Did you mean cents?" in refused, typed in refused) == (True, True)
    priced.value("result", 2, typed, new_names="on")
    fork = priced.run()
    assert fork["values"]["result"] == {"cent": 7, "password": "hunter2-hunter2", "items": ["b", "z"]}
    assert fork["values"]["text"] == "It costs 42."

    priced.press("discard")
    assert not Draft.objects.exists()
    priced.client.post(f"/sources/sandbox/thread?id={fork['id']}", {"action": "again"})
    assert 'text Undo − "It costs 4200." + "It costs 42."' in text_of(priced.client.get(TRAY))


def test_no_dialog_and_no_hint_opens_a_secret(site, workshop):
    code = """
        def keep(state):
            return {"result": {"credentials": {"for-ana": AIMessage("open sesame", id="1")}}}

        graph = chain(keep)
    """
    desk = Desk(site, workshop.write(code).record())
    told = [
        desk.client.get(f"/drafts/edit?source=default&id=t&path=result.credentials.for-ana&what={what}")
        for what in ("value", "reply")
    ]
    assert not any("sesame" in response.text for response in told)
    for path in ("result.credentials.for-an", "result.credentials.for-an.content"):
        refused = desk.client.post("/forks/new?source=default&id=t", {"action": "run", "path": path, "value": "1"})
        assert (refused.status_code, "for-ana" in refused.text) == (400, False)


def test_a_draft_is_one_persons_and_runs_only_as_it_was_shown(priced, site):
    priced.value("result.cents", 1, "42")
    seen = Draft.objects.get().revision
    assert "A draft starts from one step, and yours starts from step 1" not in priced.value("text", 2, "x")
    assert "yours starts from step 2" in priced.value("text", 1, "y", expect=409)
    stale = priced.client.post(TRAY, {"action": "run", "revision": seen})
    assert (stale.status_code, Fork.objects.exists()) == (409, False)
    priced.press("undo 1")
    priced.value("result.cents", 2, "4200")
    assert not Draft.objects.exists()  # all of it was changed back

    priced.value("result.cents", 1, "42")
    site.sign_in("operator")
    assert "You have no draft" in text_of(priced.client.get(TRAY))
    site.sign_in("viewer")
    assert priced.links("Edit result", tab="state") == []
    priced.value("result.cents", 1, "1", expect=403)


def test_a_draft_is_erased_with_its_thread_and_expires(priced):
    priced.value("result.cents", 1, "42")
    assert list(copies_of(["t"])) == [("default", "t")]
    erase_forks("default", "t")
    assert not Draft.objects.exists()
    priced.value("result.cents", 1, "42")
    Draft.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    forks.delete_expired()
    assert not Draft.objects.exists()


def test_a_repair_takes_the_draft_to_the_latest_state_unless_asked_to_go_back(priced, workshop):
    workshop.options["allow_writes"] = True
    workshop.source  # noqa: B018
    for going_back in (False, True):
        priced.value("result.cents", 1, "42")
        url = html.unescape(re.search(r'href="([^"]*)">Propose as a repair', priced.client.get(TRAY).text)[1])
        if going_back:
            url = html.unescape(re.search(r'href="([^"]*)">Go back to step 1', priced.client.get(url).text)[1])
        assert priced.client.post(url, {"reason": ""}).status_code == 400
        assert priced.client.post(url, {"reason": "It is in euros."}).status_code == 302
        repair = Repair.objects.latest("pk")
        assert ([edit["label"] for edit in repair.edits], bool(repair.rewind_to)) == (["result.cents"], going_back)
        assert not Draft.objects.exists()


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ({"path": "txet", "value": '"a"'}, "Did you mean text?"),
        ({"path": "result.cent", "value": "1"}, "Did you mean cents?"),
        ({"path": "reslt.cents", "value": "1"}, "Did you mean result?"),
        ({"path": "messages[0].contnt", "value": '"a"'}, "Did you mean content?"),
        ({"as_node": "pirce"}, "Did you mean price?"),
        ({"tool": "pay", "when": "", "kind": "result", "result": "ok"}, "No tool named pay"),
    ],
)
def test_a_misspelt_name_makes_no_fork(priced, typed, told):
    refused = priced.client.post("/forks/new?source=default&id=t&at=1", {"action": "run", **typed})
    assert (refused.status_code, told in text_of(refused), Fork.objects.exists()) == (400, True, False)
    assert f'value="{next(iter(typed.values()))}"' in refused.text


@pytest.mark.full
def test_forks_show_as_a_tree_and_any_two_are_compared(priced, workshop):
    one, two = (workshop.fork(1, set={"result.cents": cents}) for cents in (1, 2))
    assert 'first to act on it text = "It costs 1."' in priced.page_of(one)
    (link,) = priced.links("Edit text", "sandbox", one["id"], tab="state")
    priced.edit(link, "Free.")
    draft = Draft.objects.get()
    made = priced.client.post(f"/drafts?source=sandbox&id={one['id']}", {"action": "run", "revision": draft.revision})
    child = workshop._ran(made.url.rpartition("=")[2])
    tree = priced.client.get(made.url).context["family"]["branches"]
    assert [(b["fork"].pk, [c["fork"].pk for c in b["branches"]]) for b in tree] == [
        (one["id"], [child["id"]]),
        (two["id"], []),
    ]

    def compared(*picked):
        return text_of(priced.client.get("/forks/pair", {"pick": picked}, follow=True))

    assert re.search(r"It costs 1\..*It costs 2\.", compared(one["id"], two["id"]))
    assert "They first differ at step 1" in compared("", two["id"])
    assert "Pick exactly two" in compared(one["id"])
    priced.client.post(f"/sources/sandbox/thread?id={one['id']}", {"action": "delete"})
    orphan = text_of(priced.client.get("/forks/compare", {"id": child["id"]}, follow=True))
    assert ("It costs 4200." in orphan, "Free." in orphan) == (True, True)
    assert "Change and run again" not in priced.page_of(child)


@pytest.mark.full
def test_a_paused_fork_runs_only_to_a_node_that_exists_and_can_be_cancelled(priced, workshop):
    assert "no node 'tel'" in workshop.fork(0, until="tel")["message"]
    fork = workshop.fork(0, until="^")
    page = f"/sources/sandbox/thread?id={fork['id']}"
    assert "Did you mean tell?" in text_of(priced.client.post(page, {"action": "to_node", "node": "tel"}))
    assert "Cancel the run" in priced.page_of(fork)
    priced.client.post(page, {"action": "cancel"})
    assert Fork.find(fork["id"]).state == "cancelled"


@pytest.mark.full
def test_the_time_that_a_fork_waited_is_no_steps_duration(paid, workshop):
    asking = workshop.fork(0, set={"messages[0].content": "Refund B-43"})
    asking = workshop.answer(asking, {"tool_calls": [{"name": "pay", "args": {"order": "B-43", "cents": 1}}]})
    fork = workshop.answer(workshop.answer(asking, "Paid."), "Done.")
    rows = paid.client.get(f"/sources/sandbox/thread?id={fork['id']}").context["stretch"].rows
    assert [(row.title, row.seconds) for row in rows[1:]] == [("model", None), ("tools", None), ("model", None)]


@pytest.mark.full
def test_a_fake_for_certain_arguments_wins_over_a_general_one(paid, workshop):
    cases = [{"when": {}, "then": "any"}, {"when": {"order": "B-42"}, "then": "this one"}]
    assert workshop.fork(1, fakes={"pay": {"$cases": cases}})["values"]["messages"][2]["content"] == "this one"


@pytest.mark.full
def test_a_rerouted_fork_keeps_its_tasks_beside_their_steps(priced, workshop):
    fork = workshop.fork(1, as_node="price")
    table = priced.client.get(f"/sources/sandbox/thread?id={fork['id']}").context["table"]
    assert [(pair.number, [task["node"] for _, task in pair.tasks]) for pair in table.pairs] == [(1, []), (2, ["tell"])]


@pytest.mark.full
def test_a_traceback_opens_on_the_projects_own_frame(site, workshop):
    code = PAY.replace("create_agent(chat(), [pay])", "create_agent(chat(), [pay], middleware=[check])").replace(
        "    graph =",
        "    from langchain.agents.middleware import wrap_model_call\n\n    @wrap_model_call\n"
        "    def check(request, handler):\n        return json.loads('{')\n\n    graph =",
    )
    fork = workshop.write(code).record({"messages": ["hi"]}, fails=ValueError).fork()
    files = re.findall(r'File "[^"]*?([\w.]+)", line', fork["details"])
    assert files[:2] == ["agent.py", "__init__.py"]


@pytest.mark.full
def test_an_edit_reaches_the_sends_that_copy_it_exactly(workshop):
    code = """
        class Batch(TypedDict):
            orders: list
            note: str
            done: Annotated[list, operator.add]

        def pay(given):
            return {"done": [[given["order"]["cents"], given["note"]]]}

        def each(state):
            return [Send("pay", {"order": order, "note": state["note"]}) for order in state["orders"]]

        graph = StateGraph(Batch).add_node(pay).add_conditional_edges(START, each)
    """
    workshop.write(code).record({"orders": [{"cents": 1}, {"cents": 2}], "note": "old"})
    fork = workshop.fork(0, set={"orders[1].cents": 5, "note": "new"})
    assert fork["values"]["done"] == [[1, "new"], [5, "new"]]
