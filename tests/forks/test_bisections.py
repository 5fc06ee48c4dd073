"""Bisections of real threads, with real forks. `Workshop.work` checks that none has an effect."""

import io
import json
import zipfile

import pytest
from langgraph.types import Command

from agentdebug.access.accounts import shell_user
from agentdebug.config import LiveConfig
from agentdebug.core.errors import BadInput
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.bisections import lifecycle as bisections
from checkpoints.forks.erasure import copies_of, erase_forks
from checkpoints.forks.exports import exported_tests
from checkpoints.forks.models import Bisection, Fork
from checkpoints.production.models import Repair
from tests.support.site import text_of

CHECK = "def right(state):\n    assert state['result'] == 42, f\"it is {state['result']}\"\n"
PRICED = """
    from rates import RATE
    def price(state):
        return {"messages": [reply := chat().invoke(state["text"])], "result": int(reply.content) * RATE}
    graph = chain(price)
"""
SETTINGS = """
    class Order(State, total=False):
        settings: dict
    @tool
    def pay(cents: int):
        "Pays."
        return effect()
    def charge(state):
        pay.invoke({"cents": 1})
    def price(state):
        return {"result": 42 * state["settings"]["s37"]}
    graph = StateGraph(Order).add_sequence([charge, price]).add_edge(START, "charge")
"""


def started(workshop, thread="t", check="./checks.py:right", **asked):
    return bisections.create(workshop.source.name, thread, bisections.Question(check, **asked), by=shell_user())[0]


def bisect(workshop, **asked):
    bisection = started(workshop, **asked)
    while Bisection.find(bisection.pk).state == "running":
        workshop.work()
    return bisections.describe(Bisection.find(bisection.pk))


def history(workshop, count, changes):
    """Commits after the first, each with a change to rates.py. The check is in none of them."""
    workshop.write(PRICED, rates__py="RATE = 2\n")
    commits, rate = [workshop.commit()], "RATE = 2"
    for number in range(1, count + 1):
        workshop.file("rates.py", f"{changes.get(number) or rate}\n# {number}\n")
        rate = changes[number] if changes.get(number, "").startswith("RATE") else rate
        commits.append(workshop.commit())
    workshop.file("checks.py", CHECK)
    return commits


def test_the_commit_is_found_and_its_export_fails_until_the_fix(workshop, site):
    commits = history(workshop, 3, {2: "RATE = 200"})
    found = bisect(workshop.record(replies=["21"]), commits=f"{commits[0]}..HEAD")
    assert (found["culprit"]["commit"], found["objection"]) == (commits[2], "it is 4200"), found
    assert workshop.git("status", "--porcelain") == "?? checks.py"
    archive = zipfile.ZipFile(io.BytesIO(site.client.post(f"/bisections/{found['id']}", {"action": "export"}).content))
    case = exported_tests.read_case(archive.read(archive.namelist()[0]).decode(), "case")
    assert "4200" in exported_tests.failures(case, workshop.source, "")[0]
    workshop.change("200", "2", "rates.py")
    assert exported_tests.failures(case, workshop.source, "") == []


@pytest.mark.full
def test_sixteen_commits_after_the_thread_ran(workshop):
    commits = history(workshop, 16, {11: "RATE = 3"})
    workshop.git("checkout", "-q", commits[0])
    workshop.record(replies=["21"], metadata={"git_sha": commits[0]}).git("checkout", "-q", "-")
    found = bisect(workshop, commits=f"{commits[0]}..{commits[-1]}")
    assert (found["culprit"]["commit"], len(found["forks"])) == (commits[11], 6)


@pytest.mark.full
@pytest.mark.parametrize("broken", ["import missing", "RATE = None"])
def test_a_commit_that_is_broken_in_another_way_is_undecided(workshop, broken):
    commits = history(workshop, 8, {4: broken, 5: "RATE = 2", 7: "RATE = 3"})
    found = bisect(workshop.record(replies=["21"]), commits=f"{commits[0]}..")
    assert found["culprit"]["commit"] == commits[7]
    assert [trial["tried"][7:19] for trial in found["trials"] if trial["verdict"] == "undecided"] == [commits[4][:12]]


@pytest.mark.full
def test_a_commit_that_makes_the_thread_crash_is_blamed_and_a_changed_prompt_is_not(workshop):
    commits = history(workshop, 3, {})
    workshop.record(replies=["21"]).file("rates.py", "RATE = None")
    crash = workshop.commit(hours_ago=-1)
    assert bisect(workshop, commits=f"{commits[0]}..")["culprit"]["commit"] == crash
    workshop.change('state["text"]', '"Price it"')
    workshop.commit(hours_ago=-1)
    found = bisect(workshop, commits=f"{crash}..")
    assert (found["culprit"], found["trials"][1]["verdict"]) == (None, "undecided")


@pytest.mark.full
def test_changed_code_that_could_not_run_is_undecided(workshop):
    history(workshop, 2, {2: "RATE = 200"})
    workshop.change('"messages": [reply := chat().invoke(state["text"])], ', "")
    workshop.change("int(reply.content)", "len(effect()) * 7")
    workshop.commit()
    workshop.record().file("rates.py", "RATE = 2")
    workshop.commit(hours_ago=-1)
    found = bisect(workshop, commits="HEAD~1..HEAD")
    assert (found["culprit"], [trial["verdict"] for trial in found["trials"]]) == (None, ["bad", "undecided"])


def two_orders(workshop, count=64):
    workshop.write(SETTINGS, checks__py=CHECK)
    for thread, value in (("good", 1), ("t", 100)):
        settings = {f"s{n}": value for n in range(38 - count, 38)} | {"api_key": f"key-of-{thread}-123"}
        workshop.record({"settings": settings}, thread=thread)
    return workshop


@pytest.mark.parametrize("count", [2, pytest.param(64, marks=pytest.mark.full)])
def test_one_value_cures_and_becomes_a_repair_in_one_click(workshop, site, count):
    workshop.options["allow_writes"] = True
    found = bisect(two_orders(workshop, count), like="good")
    assert (found["culprit"]["paths"], len(found["forks"]) <= 14) == (["settings.s37"], True), found
    assert "api_key" not in json.dumps([fork.edits for fork in Fork.objects.all()])
    page = site.get(f"/bisections/{found['id']}")
    assert "settings.s37 = 1" in text_of(page) and found["cure"].encode() in page.content
    site.client.post("/repairs/new?source=default&id=t", {"fork": found["cure"], "reason": "A bisection"})
    assert [(edit["label"], edit["new"]) for edit in Repair.objects.get().edits] == [("settings.s37", 1)]

    assert ("default", "good") in copies_of(["good"])
    erase_forks("default", "good")
    assert (Bisection.objects.count(), Fork.objects.count()) == (0, 0)


@pytest.mark.full
def test_a_value_that_a_later_step_brought_is_found_and_an_unanswered_question_is_undecided(workshop):
    code = """
        def load(state):
            return {"text": chat().invoke("The rate?").content}
        def price(state):
            return {"result": 42 * int(state["text"]) if state["text"] != "7" else interrupt("Really?")}
        graph = chain(load, price)
    """
    workshop.write(code, checks__py=CHECK)
    for thread, rate in (("good", "1"), ("t", "100")):
        workshop.record({"messages": []}, thread=thread, replies=[rate])
    workshop.record({"messages": []}, Command(resume=42), thread="asked", replies=["7"])
    assert bisect(workshop, like="good")["culprit"] == {"paths": ["text"], "step": 1}
    found = bisect(workshop, like="asked")
    assert (found["culprit"], [trial["verdict"] for trial in found["trials"]]) == (None, ["bad", "undecided"])
    assert "nothing to cure" in bisect(workshop, thread="good", like="t")["message"]


THREE_CALLS = """
    def greet(state):
        return {"messages": [chat().invoke("Greet")]}
    def price(state):
        return {"result": int(chat().invoke("Price").content)}
    def close(state):
        return {"messages": [chat().invoke("Close")]}
    graph = chain(greet, price, close)
"""


@pytest.mark.full
def test_the_last_step_that_can_end_well_is_found_within_the_budget(workshop):
    workshop.write(THREE_CALLS, checks__py=CHECK).record(replies=["Hi", "4200", "Bye"])
    workshop.sandbox.live, prices = LiveConfig(workshop.provider.url, "the-key"), iter(["42", "7", "42"] * 9)
    workshop.provider.replies[:] = [lambda body: next(prices) if "Price" in str(body) else "Fine."] * 99
    workshop.provider.bodies.clear()
    found = bisect(workshop, steps=True)
    assert found["culprit"]["step"] == 1, found
    assert [(count["step"], count["good"], count["bad"]) for count in found["counts"]] == [(1, 2, 1), (2, 0, 3)]
    assert found["live_calls"] == len(workshop.provider.bodies) == 9

    workshop.provider.bodies.clear()
    found = bisect(workshop, steps=True, max_calls=3)
    assert (found["culprit"], len(workshop.provider.bodies), "budget" in found["message"]) == (None, 3, True)


@pytest.mark.full
def test_a_fork_that_never_got_the_later_turns_is_not_called_good(workshop):
    code = """
        def answer(state):
            return {"messages": [AIMessage(f"Rate {state['rate']}")], "result": 42 * len(state["text"])}
        class Order(State, total=False):
            rate: int
        graph = StateGraph(Order).add_node(answer).add_edge(START, "answer")
    """
    workshop.write(code, checks__py=CHECK).record({"text": "a", "rate": 1}, "long").record(
        {"text": "a", "rate": 2}, thread="good"
    )
    found = bisect(workshop, like="good")
    assert (found["culprit"], found["trials"][1]["verdict"]) == (None, "undecided")


def test_cancel_stops_the_forks_too(workshop, site):
    bisection = started(two_orders(workshop, 2), like="good")
    workshop.work()
    assert "Cancel" in text_of(site.get(f"/bisections/{bisection.pk}"))
    forks.cancel(bisection, by=shell_user())
    workshop.work()
    assert [(fork.state, fork.steps) for fork in Fork.objects.all()] == [("cancelled", [])] * 2


def test_a_wrong_question_is_refused_before_any_fork(workshop, site):
    two_orders(workshop, 2).commit()
    (workshop.folder.parent / "outside.py").write_text(CHECK)
    refusals = {
        "exactly one": {"like": "good", "steps": True},
        "no file ./chekcs.py": {"like": "good", "check": "./chekcs.py:right"},
        "function in a file of the project": {"like": "good", "check": "../outside.py:right"},
        "such as ./checks.py": {"like": "good", "check": "./checks.py:print(1)"},
        "nothing to take": {"like": "t"},
        "as OLD..NEW": {"commits": "HEAD"},
        "no commit 'v9'": {"commits": "v9..HEAD"},
        "the same commit": {"commits": "HEAD..HEAD"},
        "Choose a step": {"like": "good", "at": "2"},
    }
    for words, asked in refusals.items():
        with pytest.raises(BadInput, match=words):
            started(workshop, **asked)
    response = site.client.post(
        "/bisections/new?source=default&id=t", {"check": "./checks.py:right", "method": "steps"}
    )
    assert "No live model is allowed" in text_of(response)
    found = bisect(workshop, like="good", check="./checks.py:rihgt")
    assert (found["state"], found["forks"], "has no 'rihgt'" in found["message"]) == ("refused", [], True)


@pytest.mark.full
def test_the_command_runs_forks_side_by_side_with_a_check_from_outside_the_project(workshop, installation):
    two_orders(workshop, 8)
    (installation.folder / "mine.py").write_text(CHECK)
    asked = ["bisect", workshop.store, "t", "--project", workshop.folder, "--check", "mine.py:right"]
    found = installation.json(*asked, "--like", "good")
    assert (found["culprit"]["paths"], len(found["forks"]) == len(found["trials"])) == (["settings.s37"], True)
    done = installation.run("bisect", workshop.store, "good", workshop.folder, *asked[-2:], "--like", "t", status=1)
    assert "nothing to cure" in done.stdout
