"""Ways of running a graph that are easy to take for a change. Each is `same`, also after an unrelated edit."""

import pytest
from langgraph.types import Command

from agentdebug.core.errors import BadInput
from tests.support.models import calls
from tests.support.workshop import all_but

HEAD = '''
from dataclasses import dataclass, field
from langchain.agents import create_agent
from pydantic import Field

@tool
def pay(cents: int) -> str:
    """Pays."""
    return effect()

def alone(node, schema):
    return StateGraph(schema).add_node("work", node).add_edge(START, "work")
'''
UNSAVED = "inner = create_agent(chat(), [pay], system_prompt='Help', checkpointer=False)\n"
DELEGATE = """
@tool(description="Delegates.")
def delegate(job: str) -> str:
    effect()
    return inner.invoke({"messages": [job]})["messages"][-1].content
graph = create_agent(chat(), [delegate])
"""
PAID = [calls("pay", cents=5), "Done."]
ASKS = 'graph = alone(lambda s: {"text": f"{interrupt(1)} {s.get(\'result\')}"}, State)'
RUNS = {
    "a subgraph without checkpoints": (UNSAVED + "graph = alone(inner, State)", ["hello"], PAID),
    "a subagent with a system prompt": (UNSAVED + DELEGATE, ["hello"], [calls("delegate", job="x"), *PAID, "Fine."]),
    "a call id that is used again": ("graph = create_agent(chat(), [pay])", ["a", "b"], [PAID[0], *PAID, *PAID]),
    "an update with the answer": (ASKS, ["hello", Command(resume="yes", update={"result": 7})], []),
    "an update with a goto": (
        'graph = alone(lambda s: {"result": s["text"]}, State)',
        ["hello", Command(update={"text": "again"}, goto="work")],
        [],
    ),
    "a model's defaults": (
        "class Case(BaseModel):\n    text: str\n    id: str = Field(default_factory=lambda: uuid.uuid4().hex)\n"
        "    at: datetime = Field(default_factory=datetime.now)\ngraph = alone(lambda s: dict(s), Case)",
        [{"text": "a"}, {"text": "b"}],
        [],
    ),
    "a dataclass's defaults": (
        "@dataclass\nclass Case:\n    text: str\n    id: str = field(default_factory=lambda: uuid.uuid4().hex)\n"
        'graph = alone(lambda s: {"text": "Case " + s.id}, Case)',
        [{"text": "a"}],
        [],
    ),
    "the order of a set": (
        'graph = alone(lambda s: {"result": list(set(s["text"])), "text": " ".join({c for c in s["text"]})}, State)',
        ["the quick brown fox"],
        [],
    ),
}


@pytest.mark.parametrize(
    "run", all_but(RUNS, "a call id that is used again", "an update with the answer", "a model's defaults")
)
def test_it_is_the_same(run, workshop):
    code, inputs, replies = RUNS[run]
    workshop.write(HEAD + code).commit()
    workshop.record(*inputs, replies=replies, durability="async")
    assert workshop.verdict().startswith("same")
    workshop.change("def effect", "# A comment.\ndef effect")
    assert workshop.verdict().startswith("same")
    assert workshop.fork(follow=True)["same_as_source"] is True


def test_a_router_that_raised(workshop):
    route = 'add_conditional_edges("work", lambda s: s["result"][1].lower() and END)'
    workshop.write(f'{HEAD}graph = alone(lambda s: {{"result": ["a", None]}}, State).{route}').commit()
    assert workshop.record(fails=AttributeError).verdict().startswith("same")
    with pytest.raises(BadInput, match="What `work` wrote is not in this state"):
        workshop.fork(None, set={"result[1]": "b"})
    assert workshop.fork(None, set={"result": ["a", "b"]}, as_node="work")["state"] == "finished"
    workshop.change("None]", '"b"]')
    assert workshop.verdict() == "diverged: Step 1: `work` no longer fails."


@pytest.mark.full
def test_a_module_that_was_renamed(workshop):
    tools = f"import requests\ndef charge():\n    return requests.post('{workshop.provider.url}/effects').text"
    workshop.write(
        HEAD.replace("effect()", "charge()") + "from bank import charge\ngraph = create_agent(chat(), [pay])",
        bank__py=tools,
    )
    workshop.commit()
    workshop.record(replies=PAID).git("mv", "bank.py", "payments.py")
    workshop.change("from bank", "from payments")
    assert workshop.verdict() == "same"


def test_a_hidden_folder_is_not_taken_for_an_empty_one(workshop, tmp_path):
    workshop.write(
        f'{HEAD}import glob\ngraph = alone(lambda s: {{"result": len(glob.glob("{tmp_path}/pro*"))}}, State)'
    )
    assert workshop.record().verdict() == "same: Copied, not run: work."
    assert [ask["kind"] for ask in workshop.fork(set={"text": "other"})["asks"]] == ["node"]


@pytest.mark.full
def test_calls_side_by_side_may_all_ask_the_base_for_their_diff(workshop):
    workshop.write(
        f'{HEAD}graph = alone(lambda s: {{"messages": chat().batch([f"Go {{n}}" for n in range(12)])}}, State)'
    )
    workshop.commit()
    workshop.record().change("Go ", "Run ")
    assert {workshop.replay()["verdict"] for _ in range(15)} == {"needs_answer"}
