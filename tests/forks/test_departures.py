"""A fork can depart from its source where the thread's own states do not show it. It is then not `same`."""

import pytest
from langgraph.types import Command

from agentdebug.config import LiveConfig
from tests.support.models import calls

PAY = """
@tool
def pay() -> str:
    "Pays."
    effect()
    raise ValueError("closed")
def think(state):
    return {"messages": [chat().invoke(state["text"])]}
graph = loop(think, pay)
"""
QUOTE = """
@tool
def quote() -> str:
    "Quotes."
    return "4 EUR"
def price(state):
    return {"result": quote.invoke({})}
def inside(*nodes):
    inner = chain(*nodes).compile()
    def outer(state):
        inner.invoke(state)
        return {"text": "done"}
    return chain(outer)
"""
ASK = """
def ask(state):
    if (answer := interrupt("Refund?")) == "break":
        raise ValueError(answer)
    return {"result": interrupt(f"Really {answer}?")}
"""
NESTED = "StateGraph(State).add_node('top', inside(confirm, price).compile()).add_edge(START, 'top')"


def verdict(fork):
    return fork["state"], fork["same_as_source"], fork["divergence"] and fork["divergence"]["text"]


def test_a_fake_that_raises_another_error(workshop, site):
    workshop.write(PAY).record(replies=[calls("pay")], fails=ValueError)
    other = workshop.fork(None, fakes={"pay": {"$raise": "TimeoutError: no answer"}})
    text = "`tools` now raises TimeoutError('no answer'), where it raised ValueError('closed')."
    assert (other["same_as_source"], other["divergence"]) == (False, {"step": 2, "node": "tools", "text": text})
    assert "They first differ at step 2" in site.client.get("/forks/compare", {"id": other["id"]}).text
    assert verdict(workshop.fork(None, fakes={"pay": {"$raise": "ValueError: closed"}})) == ("failed", True, None)


@pytest.mark.parametrize("unsteady", ["uuid.uuid4()", "__file__"])
def test_an_id_or_a_path_in_an_error_is_no_departure_after_a_fake(unsteady, workshop):
    code = f"def work(state):\n    raise ValueError(quote.invoke({{}}), str({unsteady}))\ngraph = chain(work)"
    workshop.write(QUOTE + code).record(fails=ValueError)
    assert verdict(workshop.fork(fakes={"quote": "4 EUR"})) == ("failed", True, None)
    assert workshop.fork(fakes={"quote": "5 EUR"})["same_as_source"] is False


def test_a_live_reply_that_leads_to_another_error_in_a_replay(workshop):
    workshop.sandbox.live = LiveConfig(workshop.provider.url, "the-key")
    workshop.write("def work(state):\n    raise ValueError(chat().invoke('Go').content)\ngraph = chain(work)").commit()
    workshop.record(replies=["Old"], fails=ValueError).change("Go", "Run")
    workshop.provider.replies[:] = ["New"]
    assert workshop.verdict(live=True).startswith("diverged: Step 1: `work` now raises ValueError('New'), where it")


def test_an_answer_that_leads_to_another_question_or_an_error(workshop):
    workshop.write(ASK + "graph = chain(ask)").record("hello", Command(resume="yes"))
    assert verdict(workshop.fork()) == ("interrupted", True, None)
    assert verdict(workshop.answer(workshop.fork(), "yes")) == ("interrupted", True, None)
    assert verdict(workshop.answer(workshop.fork(), "no")) == ("interrupted", False, "`ask` asks another question.")
    text = "`ask` now raises ValueError('break'), where it did not fail."
    assert verdict(workshop.answer(workshop.fork(), "break")) == ("failed", False, text)


def test_an_answer_that_takes_a_node_further_than_in_the_source(workshop):
    workshop.write(ASK + "graph = chain(ask)").record()
    text = "`ask` asks a question that it did not ask in the source."
    assert verdict(workshop.answer(workshop.fork(), "yes")) == ("interrupted", False, text)


def test_changed_code_that_asks_another_question(workshop):
    workshop.write(ASK + "graph = chain(ask)").record().change("Refund?", "Pay?")
    assert verdict(workshop.fork()) == ("interrupted", False, "`ask` asks another question.")


def test_a_fake_that_changes_only_the_inside_of_a_subgraph(workshop):
    workshop.write(QUOTE + "graph = inside(price)").record()
    assert verdict(workshop.fork(fakes={"quote": "4 EUR"})) == ("finished", True, None)
    text = "`outer > price` left another value in `result`."
    assert verdict(workshop.fork(fakes={"quote": "5 EUR"})) == ("finished", False, text)


def test_a_departure_is_remembered_when_the_fork_goes_on(workshop):
    code = "def confirm(state):\n    interrupt('Sure?')\ngraph = inside(price, confirm)"
    workshop.write(QUOTE + code).record("hello", Command(resume="yes"))
    fork = workshop.answer(workshop.fork(fakes={"quote": "5 EUR"}), "yes")
    assert verdict(fork) == ("finished", False, "`outer > price` left another value in `result`.")


@pytest.mark.parametrize("graph", ["inside(confirm, price)", pytest.param(NESTED, marks=pytest.mark.full)])
def test_a_fork_from_inside_a_subgraph_does_not_miss_a_question_from_before_its_start(graph, workshop):
    workshop.write(f"{QUOTE}def confirm(state):\n    interrupt('Sure?')\ngraph = {graph}")
    workshop.record("hello", Command(resume="yes"))
    with workshop.saver() as saver:
        starts = [found.checkpoint["id"] for found in saver.list(None) if found.metadata["parents"]]
    assert {verdict(workshop.fork(at, follow=True)) for at in starts} == {("finished", True, None)}


def test_an_edit_inside_a_subgraph(workshop):
    workshop.write(QUOTE + ASK + "graph = inside(price, ask)").record()
    with workshop.saver() as saver:
        inner = next(found.config["configurable"] for found in saver.list(None) if found.metadata["parents"])
    at = inner["checkpoint_id"]
    assert verdict(workshop.fork(at, set={"result": "4 EUR"})) == ("interrupted", True, None)
    text = "The edit left another value in `result`, inside a subgraph."
    assert verdict(workshop.fork(at, set={"result": "5 EUR"})) == ("interrupted", False, text)
    assert workshop.fork(at, as_node="price")["same_as_source"] is True
    assert workshop.fork(at, as_node="__start__")["same_as_source"] is False


def test_a_fake_that_changes_a_node_beside_one_that_waits(workshop):
    code = "graph = chain(ask).add_node(price).add_edge(START, 'price')"
    workshop.write(QUOTE + ASK + code).record()
    text = "`price` left another value in `result`."
    assert verdict(workshop.fork(fakes={"quote": "5 EUR"})) == ("interrupted", False, text)


def test_an_edit_that_a_later_node_overwrites(workshop):
    workshop.write("def work(state):\n    return {'text': 'done'}\ngraph = chain(work)").record()
    text = "The edit left another value in `text`."
    assert verdict(workshop.fork(set={"text": "other"})) == ("finished", False, text)


@pytest.mark.parametrize(("body", "state"), [("1 / 0", "failed"), ("interrupt('Sure?')", "interrupted")])
def test_a_node_that_the_source_never_ran(body, state, workshop):
    workshop.write(f"def work(state):\n    {body}\ngraph = chain(work)").record(interrupt_before=["work"])
    assert verdict(workshop.fork(None))[:2] == (state, False)
