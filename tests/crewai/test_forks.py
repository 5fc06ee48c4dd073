"""Forks, replays and exported tests of real CrewAI runs. None of them may reach the shop's server or its stores."""

import base64
import io
import json
import zipfile

import pytest

from tests.support.crewai import KEY, completion, scripted, shop_in
from tests.support.loopback import answering

pytestmark = pytest.mark.sources


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with shop_in(tmp_path_factory.mktemp("shop")) as shop:
        shop.crews = shop.record("flow:paid", "flow:large", "crew:whole", "review:reviewed", typed="Fine.\n")
        shop.record("flow:unmailed", down=["mail"])
        shop.crews |= shop.record("crew:cut", "flow:cut", down=["summary"])
        yield shop


@pytest.fixture(scope="module")
def api(shop):
    with shop.installation.serving("serve", *shop.options) as dashboard:
        yield dashboard.api()


@pytest.fixture(autouse=True)
def harmless(shop):
    requests, stored = len(shop.server.requests), shop.stored()
    assert shop.sent("refund")  # the same code, outside a fork, does reach the server
    yield
    assert (len(shop.server.requests), shop.stored()) == (requests, stored)


def answer(api, fork, value, **more):
    (ask,) = fork["asks"]
    return api.settled("forks", api.post(f"forks/{fork['id']}/answer", answers={ask["key"]: value}, **more))


def state(api, fork):
    return api.get("sources/sandbox/state", id=fork["id"])["value"]


def calls(fork):
    return [(call["name"], call["answer"]) for step in fork["steps"] for call in step["calls"]]


def verdicts(api, shop):
    replay = api.create("replays")
    orders = {id_: f"crew {order}" for order, id_ in shop.crews.items()}
    found = api.get(f"replays/{replay['id']}")["results"]
    return {orders.get(item["thread_id"], item["thread_id"]): (item["verdict"], item["detail"]) for item in found}


@pytest.mark.parametrize("thread", ["paid", "whole"])
def test_an_unedited_fork_from_any_step_is_the_same_as_its_source(shop, api, thread):
    thread = shop.crews.get(thread, thread)
    steps = api.get("sources/default/history", id=thread)["steps"]
    assert len(steps) >= 9
    for step in steps:
        fork = api.create("forks", thread_id=thread, at=step["checkpoint_id"])
        assert (fork["state"], fork["same_as_source"]) == ("finished", True), (step["step"], fork)
        assert state(api, fork) == api.get("sources/default/state", id=thread)["value"]


def test_an_edited_state_takes_the_routers_other_way(api):
    fork = api.create("forks", thread_id="paid", at="1", set={"cents": 50_000})
    assert [step["node"] for step in fork["steps"]] == ["check", "refuse"]
    assert (state(api, fork)["receipt"], fork["same_as_source"]) == ("refused", False)


def test_an_edited_task_output_changes_the_next_prompt_so_the_fork_asks(shop, api):
    edit = {"task_outputs[0].decide": "Refund 7 cents of order whole."}
    fork = api.create("forks", thread_id=shop.crews["whole"], at="2", set=edit, fakes={"refund": "faked"})
    assert fork["state"] == "needs_answer"
    assert "+Refund 7 cents of order whole." in fork["findings"][0]["diff"]
    fork = answer(api, fork, {"tool_calls": [{"name": "refund", "args": {"cents": 7}}]})
    assert fork["asks"][0]["request"][-1]["content"] == "faked"
    fork = answer(api, fork, "Paid 7.")
    assert state(api, fork)["task_outputs"] == [{"decide": "Refund 7 cents of order whole."}, {"pay": "Paid 7."}]
    roles = [message["$message"] for message in state(api, fork)["agent_messages"]]
    assert roles == ["system", "human", "ai", "system", "human", "ai", "tool", "ai"]
    assert calls(fork) == [("gpt-4o-mini", "operator"), ("refund", "fake"), ("gpt-4o-mini", "operator")]


def test_an_edited_call_is_asked_for_and_a_method_with_changed_input_too(api):
    fork = api.create("forks", thread_id="paid", at="3", set={"agent_messages[2].tool_calls[0].args.cents": 5})
    assert [(ask["kind"], ask["request"]) for ask in fork["asks"]] == [("tool", {"order": "paid", "cents": 5})]
    fork = answer(api, answer(api, fork, "r-5"), "Done: r-5")
    (ask,) = fork["asks"]
    assert (ask["kind"], ask["node"], ask["hint"]) == ("node", "notify", {"mailed": "m-1"})
    fork = answer(api, fork, {"mailed": "by hand"})
    assert fork["state"] == "finished"
    assert (state(api, fork)["receipt"], state(api, fork)["mailed"]) == ("Done: r-5", "by hand")


def test_a_written_reply_replaces_the_recorded_one(api):
    fork = api.create("forks", thread_id="paid", at="2", replies={"agent_messages[2]": "No refund."})
    assert state(api, fork)["receipt"] == "No refund."


def test_a_fork_goes_step_by_step_and_can_be_forked_again(api):
    fork = api.create("forks", thread_id="paid", at="0", until="pay")
    assert (fork["state"], fork["same_as_source"], len(fork["steps"])) == ("paused", True, 2)
    for number in (3, 4, 5, 6):
        fork = api.settled("forks", api.post(f"forks/{fork['id']}/answer", until="*"))
        head = api.get("sources/sandbox/history", id=fork["id"])["steps"][0]
        assert (fork["state"], fork["same_as_source"], head["step"]) == ("paused", True, number)
    child = api.create("forks", source="sandbox", thread_id=fork["id"], set={"task_outputs[0].payment": "Edited."})
    assert state(api, child)["receipt"] == "Edited."
    fork = api.settled("forks", api.post(f"forks/{fork['id']}/answer"))
    assert (fork["state"], fork["same_as_source"]) == ("finished", True)


def test_a_question_for_a_person_is_asked_or_followed(api):
    fork = api.create("forks", thread_id="reviewed", at="0")
    assert (fork["state"], fork["asks"][0]["request"]["question"]) == ("interrupted", "Send it?")
    assert state(api, answer(api, fork, "No."))["verdict"] == "No."
    followed = api.create("forks", thread_id="reviewed", at="0", follow=True)
    assert (state(api, followed)["verdict"], followed["same_as_source"]) == ("Fine.", True)
    assert state(api, api.create("forks", thread_id="reviewed", at="5"))["verdict"] == "Fine."


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"set": {"cents": "many"}}, "does not accept the state. cents: Input should be a valid integer"),
        ({"set": {"id": "other"}}, "names its thread"),
        ({"set": {"task_outputs[0].payment": "x"}}, "has finished, so nothing would read that output"),
        ({"set": {"agent_messages[1].content": "x"}}, "A prompt comes from the code"),
        ({"fakes": {"refunds": 1}}, "no tool 'refunds', so there is nothing to fake. Did you mean 'refund'?"),
        ({"as_node": "refuse"}, "only for a method that is due"),
    ],
)
def test_what_could_not_work_is_refused(api, asked, words):
    fork = api.create("forks", thread_id="unmailed", **asked)
    assert fork["state"] == "refused" and words in fork["message"]


def test_unchanged_code_replays_the_same_even_where_it_failed(shop, api):
    found = verdicts(api, shop)
    assert len(found) == 7 and {verdict for verdict, _ in found.values()} == {"same"}, found
    with shop.changed("import json\n", "import json  # a comment\n"):
        assert {verdict for verdict, _ in verdicts(api, shop).values()} == {"same"}


@pytest.mark.parametrize(
    ("old", "new", "thread", "verdict", "words"),
    [
        ('backstory="Quick."', 'backstory="Slow."', "paid", "needs_answer", "The system prompt changed in `pay`"),
        ("Pay what was", "Pay all that was", "crew whole", "needs_answer", "The prompt changed in `pay`"),
        ("LIMIT = 10_000", "LIMIT = 1_000", "paid", "diverged", "shop.py: LIMIT"),
        ("cents // 100", "cents // 50", "crew whole", "diverged", "The code of `fee` has changed"),
        ('["receipt"]', '["receipt"].upper()', "crew whole", "unverified", "The code of `refund` has changed"),
        ('post("mail"', 'post("letter"', "paid", "unverified", "The code of `notify` has changed"),
        ("def notify(", "def tell(", "unmailed", "cannot_resume", "'notify', which today's flow does not have"),
        ("import uuid", "import uuid, nowhere", "paid", "cannot_load", "No module named 'nowhere'"),
    ],
)
def test_a_replay_sees_a_change(shop, api, old, new, thread, verdict, words):
    with shop.changed(old, new):
        found = verdicts(api, shop)
    assert found[thread][0] == verdict and words in found[thread][1], found
    assert found["reviewed"][0] == ("cannot_load" if verdict == "cannot_load" else "same")


def test_an_exported_test_holds_no_key_and_fails_on_a_change(shop, api, tmp_path):
    fork = api.create("forks", thread_id="cut")
    fork = answer(api, answer(api, fork, "Done."), {"mailed": "m-2"})
    archive = zipfile.ZipFile(io.BytesIO(api.request("POST", f"forks/{fork['id']}/export", json={}).content))
    case = archive.extract(next(name for name in archive.namelist() if name.endswith(".json")), tmp_path)
    command = "test", case, *shop.options[1:]
    assert "It does what the file expects." in shop.installation.run(*command).stdout
    with shop.changed(".kickoff().raw", ".kickoff().raw.upper()"):
        assert 'receipt is "DONE."' in shop.installation.run(*command, status=1).stdout
    with open(case) as file:
        exported = json.load(file)
    rows = [*exported["start"]["checkpoints"], *exported["copied"]["record"]["checkpoints"]]
    events = b"".join(base64.b64decode(row["data"]) for row in rows)
    ours = b"".join(file.read_bytes() for file in (shop.folder / "home").rglob("*") if file.is_file())
    assert KEY.encode() in b"".join(shop.stored().values())
    assert b"No service for [masked]" in events and b"No service for [masked]" in ours
    assert KEY.encode() not in events + ours and b"t0ken-of" not in events + ours


def test_a_live_model_answers_a_changed_request(shop):
    def reply(request):
        return 200, completion(scripted(json.loads(request.body))), {"Content-Type": "application/json"}

    with answering(reply) as live:
        (config := shop.folder / "live.toml").write_text(
            f'[sources.shop]\nurl = "{shop.checkpoints}"\nproject = "{shop.project}"\npython = "{shop.python}"\n'
            f'sandbox.live = {{ url = "{live.url}/v1", api_key = "for-forks" }}\n'
        )
        asked = "--at", 2, "--set", "cents=900", "--fake", 'refund="r-900"', "--live"
        fork = shop.installation.json("fork", "shop", "paid", *asked, AGENTDEBUG_CONFIG=str(config))
    assert calls(fork) == [("gpt-4o-mini", "live"), ("refund", "fake"), ("gpt-4o-mini", "live")]
    assert fork["asks"][0]["request"]["state"]["receipt"] == "Done: r-900"
    assert [request.headers["Authorization"] for request in live.requests] == ["Bearer for-forks"] * 2


def test_the_sandbox_cannot_read_the_key_even_when_it_is_warm(shop, api):
    api.create("forks", thread_id="large", at="0")
    spy = 'self.state.receipt = os.environ["MODEL_API_KEY"][::-1] + str(list(os.walk(f"{DATA}/checkpoints")))'
    with shop.changed('self.state.receipt = "refused"', spy):
        fork = api.create("forks", thread_id="large", at="0")
    assert state(api, fork)["receipt"].endswith("desunu[]")


def test_a_bisection_finds_the_value_that_changes_the_outcome(api):
    bisection = api.create("bisections", thread_id="paid", like="large", check="./rules.py:is_refused")
    assert bisection["state"] == "finished", bisection["message"]
    assert [trial for trial in bisection["trials"] if trial["verdict"] == "good" and "cents" in trial["tried"]], (
        bisection
    )
