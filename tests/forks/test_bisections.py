"""Bisections of real threads, with real forks. `Workshop.work` checks that none has an effect."""

import io
import json
import subprocess
import sys
import sysconfig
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
    assert found["cure"] in installation.run("show", workshop.store, found["cure"]).stdout
    assert installation.json("blame", workshop.store, found["cure"], "result")[0]["new"] == 42


def verdicts_of(found):
    return [trial["verdict"] for trial in found["trials"]]


ASKS_FIRST = """
    def talk(state):
        if state["text"] == "yes":
            return {"result": 0, "messages": [AIMessage("Refunded.")]}
        return {"result": 1, "messages": [AIMessage("Shall I?")]}
    graph = chain(talk)
"""


@pytest.mark.full
def test_a_fork_that_stopped_before_a_later_turn_is_not_called_bad(workshop):
    check = "def right(state):\n    return state.get('result') != 1\n"
    workshop.write(ASKS_FIRST.replace('"result": 0', '"result": 1'), checks__py=check).commit()
    workshop.record("refund it", "yes").change('1, "messages": [AIMessage("Ref', '0, "messages": [AIMessage("Ref')
    workshop.commit(hours_ago=-1)
    workshop.change("Shall I?", "May I?")
    workshop.commit(hours_ago=-1)
    found = bisect(workshop, commits="HEAD~1..")
    assert (found["culprit"], verdicts_of(found)) == (None, ["good", "undecided"])
    assert "`--any-wording`" in found["message"]
    assert verdicts_of(bisect(workshop, commits="HEAD~1..", any_wording=True)) == ["good", "good"]


@pytest.mark.full
def test_a_fork_that_waits_at_an_earlier_question_of_the_same_node_is_undecided(workshop):
    code = """
        def ask(state):
            return {"result": interrupt("How much?" if "result" not in state else "More?")}
        graph = chain(ask).add_edge("ask", "ask")
    """
    workshop.write(code, checks__py=CHECK).commit()
    workshop.record("hi", Command(resume=42)).change("How much?", "What amount?")
    workshop.commit(hours_ago=-1)
    assert verdicts_of(bisect(workshop, commits="HEAD~1..")) == ["good", "undecided"]


ROUTED = """
    def load(state):
        return {"text": chat().invoke("Which?").content}
    graph = StateGraph(State).add_node(load).add_node("yes", lambda _: {"result": 42})
    graph.add_node("no", lambda _: {"result": 0}).add_node("log", lambda _: None)
    graph.add_edge("yes", "log").add_edge("no", "log")
    graph.add_conditional_edges(FROM, lambda state: "yes" if len(state["text"]) < 9 else "no", ["yes", "no"])
"""


@pytest.mark.full
@pytest.mark.parametrize("ran_first", [True, False])
def test_a_commit_that_changes_the_edge_from_start_is_found(workshop, ran_first):
    first = workshop.write(ROUTED.replace("FROM", "START"), checks__py=CHECK).commit()
    if ran_first:
        workshop.record("short")
    workshop.change("< 9", "< 2")
    culprit = workshop.commit(hours_ago=-ran_first or 0.5)
    if not ran_first:
        workshop.record("short")
    assert bisect(workshop, commits=f"{first}..")["culprit"]["commit"] == culprit


@pytest.mark.full
@pytest.mark.parametrize(("node", "step"), [("START", 0), ("'load'", 1)])
def test_the_value_that_a_router_read_is_blamed_and_not_what_came_of_it(workshop, site, node, step):
    entry = "    graph.add_edge(START, 'load')\n" * step
    workshop.write(ROUTED.replace("FROM", node) + entry, checks__py=CHECK).options["allow_writes"] = True
    for thread, text in (("good", "short"), ("t", "much too long")):
        workshop.record({"text": "" if step else text}, thread=thread, replies=[text])
    found = bisect(workshop, like="good")
    assert found["culprit"] == {"paths": ["text"], "step": step}, found
    site.client.post("/repairs/new?source=default&id=t", {"fork": found["cure"], "reason": "A bisection"})
    assert Repair.objects.get().as_node == Fork.find(found["cure"]).as_node != ""


@pytest.mark.full
def test_a_node_that_routes_by_its_own_goto_leaves_no_false_verdict(workshop):
    code = """
        def load(state):
            return Command(update={"text": (text := chat().invoke("Which?").content)}, goto=text)
        graph = chain(load).add_node("yes", lambda _: {"result": 42}).add_node("no", lambda _: {"result": 0})
    """
    workshop.write(code, checks__py=CHECK)
    for thread, text in (("good", "yes"), ("t", "no")):
        workshop.record({"text": ""}, thread=thread, replies=[text])
    found = bisect(workshop, like="good")
    assert (found["culprit"], verdicts_of(found)) == (None, ["undecided", "undecided"])


@pytest.mark.full
def test_a_models_one_off_mistake_is_not_blamed_on_a_value(workshop):
    code = """
        def price(state):
            return {"messages": [reply := chat().invoke(state["text"])], "result": int(reply.content)}
        graph = chain(price)
    """
    workshop.write(code, checks__py=CHECK).record({"text": "Price"}, replies=["4200"])
    workshop.record({"text": "Price, please"}, thread="good", replies=["42"])
    workshop.sandbox.live, workshop.provider.replies[:] = LiveConfig(workshop.provider.url, "the-key"), ["42"] * 9
    found = bisect(workshop, like="good", live=True)
    assert (found["culprit"], "ends well with no change" in found["message"]) == (None, True)


@pytest.mark.full
def test_a_package_that_is_installed_from_the_repository_is_the_commits_own(workshop, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "own.pth").write_text(f"{sysconfig.get_path('purelib')}\n{workshop.folder / 'libs'}\n")
    workshop.options["python"] = str(tmp_path / "env/bin/python")
    workshop.write(PRICED.replace('state["text"]', '"Price"'), checks__py=CHECK).file("old/rates.py", "RATE = 2")
    elsewhere = workshop.commit()
    workshop.file("libs/rates.py", "RATE = 2")
    first = workshop.commit()
    workshop.file("libs/rates.py", "RATE = 200")
    culprit = workshop.commit()
    workshop.record_apart("t", ["21"])
    assert bisect(workshop, commits=f"{first}..")["culprit"]["commit"] == culprit
    assert verdicts_of(bisect(workshop, commits=f"{elsewhere}..{first}")) == ["undecided", "good"]


@pytest.mark.full
def test_commits_are_judged_while_the_working_copy_does_not_load(workshop):
    commits = history(workshop, 1, {1: "RATE = 200"})
    workshop.record(replies=["21"]).file("agent.py", "def half_typed(")
    assert bisect(workshop, commits=f"{commits[0]}..")["culprit"]["commit"] == commits[1]
