"""A replay compares today's code with the code that the thread ran under."""

import shutil

import pytest
from langgraph.types import Command

from agentdebug.core.errors import BadInput
from checkpoints.forks.replays import lifecycle as replays
from tests.support.models import calls
from tests.support.site import text_of

AGENT = '''
    from pathlib import Path
    import prices

    RULE = (Path(__file__).resolve().parent / "rule.txt").read_text()

    @tool
    def quote(part: str) -> str:
        """Gives a price."""
        return f"{prices.cents(part)} cents, offer {uuid.uuid4()}"

    @tool
    def order(part: str) -> str:
        """Orders a part."""
        return effect() + prices.CURRENCY

    @tool
    def never_called() -> str:
        """Is offered."""
        return "idle"

    def think(state):
        # Time and chance are in the prompt, and the messages' ids too.
        system = f"{RULE} It is {datetime.now().isoformat()}. Ticket {uuid.uuid4()}. {state['messages'][:1]}"
        model = chat(temperature=0.2).bind_tools([quote, order, never_called])
        return {"messages": [model.invoke([("system", system), *state["messages"]])]}

    graph = loop(think, quote, order, never_called)
'''
PRICES = 'CURRENCY = " EUR"\nUNUSED = 1\n\ndef cents(part):\n    return len(part) * 10\n\ndef other():\n    return 1\n'


@pytest.fixture
def parts(workshop):
    workshop.write(AGENT, prices__py=PRICES, rule__txt="Always help.", README__md="Parts")
    workshop.first = workshop.commit()
    return workshop.record(replies=[calls("quote", part="bolt"), calls("order", part="bolt"), "Ordered."])


def test_what_the_thread_did_not_use_may_change(parts):
    assert parts.replay()["base"] == f"commit {parts.first[:12]}, the last before the thread began"
    parts.change("Parts", "Spare parts", "README.md")
    parts.change("UNUSED = 1", "UNUSED = 2", "prices.py")
    parts.change("return 1", "return 2", "prices.py")
    parts.change("def cents(part):", "# In cents.\ndef cents(part):\n    '''The price.'''", "prices.py")
    parts.change('"idle"', '"busy"')
    parts.file("new.py", "raise SystemExit")
    status = parts.git("status", "--porcelain")
    assert parts.verdict() == "same"
    assert parts.git("status", "--porcelain") == status
    parts.commit(hours_ago=0)
    assert parts.verdict() == "same"


@pytest.mark.parametrize(
    ("file", "old", "new", "cause", "lines"),
    [
        ("rule.txt", "Always help", "Refuse everything", "the system prompt", ("-Always help.", "+Refuse everything.")),
        ("agent.py", "temperature=0.2", "temperature=0.2, model='large'", "the model", ("-small", "+large")),
        ("agent.py", "temperature=0.2", "temperature=0.9", "the model's parameters", ("+temperature: 0.9",)),
        ("agent.py", "Is offered.", "Is free.", "the tool list", ("+never_called.description: Is free.",)),
        ("agent.py", '*state["messages"]])', '*state["messages"], "Be brief."])', "the prompt", ("+Be brief.",)),
    ],
)
def test_a_changed_request_shows_as_a_diff(parts, file, old, new, cause, lines):
    parts.change(old, new, file)
    result = parts.replay()
    assert (result["verdict"], result["cause"]) == ("needs_answer", f"{cause} changed in `think`")
    assert all(line in result["diff"] for line in lines), result["diff"]


def test_threads_are_grouped_by_cause_and_the_diff_is_on_the_pages(parts, site):
    parts.record(thread="u")
    parts.change("Always help", "Use token=abc123456 <b>", "rule.txt")
    parts.replay_all("t", "u")
    cause = "the system prompt changed in `think`"
    assert replays.causes(parts.last) == [{"verdict": "needs_answer", "cause": cause, "threads": 2}]
    fork = parts.fork()
    assert (fork["state"], fork["findings"][0]["kind"]) == ("needs_answer", "request")
    for page in (site.get(f"/replays/{parts.last.pk}"), site.get("/sources/sandbox/thread", id=fork["id"])):
        assert "+ Use token=[masked] <b>." in text_of(page)
        assert b"abc123456" not in page.content
    assert "2 threads: the system prompt changed" in text_of(site.get(f"/replays/{parts.last.pk}"))


def test_a_changed_tool_is_tried_and_is_unverified_if_it_reaches_out(parts):
    parts.change("len(part) * 10", "10 * len(part)", "prices.py")
    assert parts.verdict() == "same"
    parts.change("10 *", "11 *", "prices.py")
    assert parts.replay()["cause"] == "the code of `quote` changed"
    assert parts.verdict().startswith("diverged: Step 2:")
    assert parts.fork(1)["values"]["messages"][2]["content"].startswith("44 cents")
    parts.git("checkout", "prices.py")
    parts.change("EUR", "USD", "prices.py")
    assert parts.verdict() == (
        "unverified: Step 4: The code of `order` has changed (`prices.py: CURRENCY`), and it cannot run in the sandbox."
    )
    assert parts.fork()["same_as_source"] is None


def test_the_base_comes_from_the_metadata_or_is_given(parts, tmp_path):
    old = shutil.copytree(parts.folder, tmp_path / "old", ignore=shutil.ignore_patterns(".git"))
    parts.change("Always help", "Refuse", "rule.txt")
    second = parts.commit(hours_ago=0.5)  # made before the thread, but not yet deployed
    parts.git("checkout", "-q", parts.first)
    parts.record(thread="named", metadata={"git_sha": parts.first})
    parts.git("checkout", "-q", second)
    result = parts.replay("named")
    assert (result["verdict"], "metadata" in result["base"]) == ("needs_answer", True)
    verdicts = [parts.replay(base=base)["verdict"] for base in ("HEAD~1", str(old), "HEAD")]
    assert verdicts == ["needs_answer", "needs_answer", "same"]
    for wrong in ("no-such-tag", "--all", str(tmp_path / "nowhere")):
        with pytest.raises(BadInput, match="base"):
            parts.replay(base=wrong)


def test_a_page_or_the_api_cannot_name_a_folder(parts, site):
    body = {"source": parts.source.name, "thread_id": "t", "base": str(parts.folder)}
    assert b"Only a command" in site.client.post("/api/v1/forks", body, "application/json").content


def test_without_git_a_newer_file_is_unverified_only_if_the_thread_used_it(parts):
    shutil.rmtree(parts.folder / ".git")
    parts.change("Parts", "Spare parts", "README.md")
    parts.file("unrelated.py", "x = 1")
    assert parts.verdict() == "same"
    parts.change("Always help", "Refuse", "rule.txt")
    assert parts.verdict().startswith("unverified: `rule.txt` changed after the thread ran")
    assert parts.verdict(base=str(parts.folder)) == "same"


def test_a_base_that_does_not_reproduce_the_thread_is_called_wrong(workshop):
    workshop.write("def count(state):\n    return {'result': 1}\ngraph = chain(count)").commit()
    workshop.change("'result': 1", "'result': 2")  # deployed without a commit
    workshop.record()
    workshop.change("def count", "\ndef count")
    assert workshop.verdict().startswith("unverified: Step 1: The base does not reproduce `count`. Name the code")


def test_a_base_that_does_not_load_leaves_the_thread_unverified(workshop):
    workshop.write(f"import gone\n{AGENT}".replace("\n    ", "\n"), prices__py=PRICES, rule__txt="Help.").commit()
    workshop.change("import gone\n", "")
    workshop.record()
    workshop.change("Help", "Refuse", "rule.txt")
    workshop.change("RULE =", "\nRULE =")
    assert "the base does not load" in (verdict := workshop.verdict()) and verdict.startswith("unverified")


def test_a_changed_node_that_cannot_run_is_unverified(workshop):
    code = """
        class Desk:
            def __init__(self):
                self.suffix, self.other = "!", 1
            def pay(self, state):
                return {"result": effect() + self.suffix}
            def idle(self):
                return 1
        graph = chain(Desk().pay)
    """
    workshop.write(code).commit()
    workshop.record()
    workshop.change("return 1", "return 2")
    workshop.change("text: str", "text: str\n    extra: int")
    assert workshop.verdict() == "same: Copied, not run: pay."
    workshop.change("+ self.suffix", "+ self.suffix * 2")
    assert workshop.verdict().startswith("unverified: Step 1: The code of `pay` has changed (`agent.py: Desk.pay`)")


def test_other_calls_to_the_store_are_a_divergence(workshop):
    code = """
        from langgraph.store.memory import InMemoryStore
        (memory := InMemoryStore()).put(("rates",), "EUR", {"rate": 2})
        def note(state, store):
            store.put(("notes",), str(uuid.uuid4()), {"at": datetime.now().isoformat()}, index=["at"])
            return {"result": store.get(("rates",), "EUR").value}
        graph = StateGraph(State).add_node("note", lambda s, runtime: note(s, runtime.store)).add_edge(START, "note")
        graph = graph.compile(store=memory)
    """
    workshop.write(code).commit()
    workshop.record().change("    store.put(", "    len(state)\n    store.put(")
    assert workshop.verdict() == "same"
    workshop.change('index=["at"]', "index=False")
    assert workshop.verdict() == "diverged: Step 1: `note` makes other calls to the Store."


def test_errors_are_compared_also_inside_a_subgraph(workshop):
    code = """
        def score(state):
            return {"result": 1}
        def decide(state):
            return {"result": state["currency"]}
        graph = StateGraph(State).add_node("policy", chain(score, decide).compile()).add_edge(START, "policy")
    """
    workshop.write(code).commit()
    workshop.record(fails=KeyError)
    assert workshop.verdict() == "same: It gets as far as the source did."
    for old, new, expected in (
        ('{"result": 1}', "1 / 0", "`policy > score` now raises ZeroDivisionError"),
        ('"currency"', '"rate"', "`policy > decide` now raises KeyError('rate'), where it raised KeyError('currency')"),
        ('state["currency"]', "2", "`policy > decide` no longer fails"),
        ('{"result": 1}', '{"result": 2}', "`policy > score` left another value in `result`"),
    ):
        workshop.change(old, new)
        assert workshop.verdict().startswith(f"diverged: Step 1: {expected}")
        workshop.git("checkout", "agent.py")


def test_a_thread_goes_on_past_a_call_that_failed(workshop):
    code = """
        @tool
        def track() -> str:
            "Tracks a parcel."
            effect()
            raise TimeoutError("down")
        def think(state):
            return {"messages": [chat().invoke(state["text"])]}
        graph = loop(think, track)
    """
    workshop.write(code).commit()
    workshop.record("where?", "hello?", "now?", replies=[calls("track"), "Sorry.", calls("track")], fails=TimeoutError)
    assert workshop.verdict().startswith("same")
    assert workshop.fork(None)["asks"][0]["name"] == "track"
    workshop.change('    effect()\n    raise TimeoutError("down")', '    return "here"')
    assert workshop.verdict().startswith("diverged: Step 2: `tools` no longer fails. The code of `track` has changed")


def test_steps_before_an_edit_are_replayed_and_unsaved_ones_are_not_called_fine(workshop):
    code = """
        def first(state):
            return {"result": 1}
        def second(state):
            return {"text": interrupt("Sure?")}
        graph = chain(first, second)
    """
    workshop.write(code).commit()
    workshop.record().record("hello", Command(resume="yes"), thread="exit", durability="exit")
    with workshop.imported() as agent, workshop.saver() as saver:
        agent.graph.compile(saver).update_state({"configurable": {"thread_id": "t"}}, {"result": 5}, "first")
    assert [row["verdict"] for row in workshop.replay_all("t", "exit")] == ["same", "same"]
    workshop.change('"result": 1', '"result": 2')
    assert [row["verdict"] for row in workshop.replay_all("t", "exit")] == ["diverged", "unverified"]


@pytest.mark.full
def test_the_base_is_not_taken_from_an_editable_install(workshop, tmp_path):
    workshop.write(
        "from desk import RULE\ndef think(state):\n    return {'messages': [chat().invoke(RULE)]}\ngraph = chain(think)"
    )
    workshop.file("lib/inner/desk/__init__.py", "RULE = 'Help.'")
    setup = "[project]\nname = 'desk'\nversion = '1'\n[tool.setuptools]\npackage-dir = {desk = 'inner/desk'}"
    workshop.file("lib/pyproject.toml", setup)
    workshop.install(
        "langgraph", "langgraph-checkpoint-sqlite", "langchain-openai", "--editable", str(workshop.folder / "lib")
    )
    workshop.commit()
    workshop.record_apart("t", [])
    workshop.change("Help", "Refuse", "lib/inner/desk/__init__.py")
    assert "+Refuse." in workshop.replay()["diff"]
