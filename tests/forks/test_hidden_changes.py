"""Changes that leave every state as it was, as long as the record gives the answers. None may pass as `same`."""

import shutil

import pytest
from langgraph.types import Command

from tests.support.models import calls
from tests.support.workshop import all_but

PAID = [calls("pay", cents=5), "Done."]
LOOP = """
def think(state):
    return {"messages": [chat().invoke(state["messages"])]}
graph = loop(think, pay)
"""
HEAD = """
import importlib, sqlite3, string
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_model_call, wrap_tool_call
from pydantic import Field, field_validator
HERE = Path(__file__).parent
"""


def pay(body, decorator="@tool"):
    return f'\n{decorator}\ndef pay(cents: int) -> str:\n    """Pays."""\n    {body}\n'


def edit(workshop, old, new):
    """In whichever file has the text."""
    [file] = (file for file in workshop.folder.rglob("*.*") if ".git" not in file.parts and old in file.read_text())
    workshop.change(old, new, file)


# What a tool depends on. Each holds the number 17, or reads a file that does.
USED = {
    "listed file": ("", '[p.read_text() for p in (HERE / "rules").glob("*.md")]', "rules/fee.md"),
    "built name": ("", '(HERE / "rules" / f"{cents}.md").read_text()', "rules/5.md"),
    "template": ('TEXT = string.Template((HERE / "fee.tpl").read_text())', "TEXT.template", "fee.tpl"),
    "dataclass": ("@dataclass\nclass Bill:\n    fees: list = field(default_factory=lambda: [-17])", "Bill().fees", ""),
    "named tuple": ("class Bill(NamedTuple):\n    fee: int = -17", "Bill().fee", ""),
    "private attribute": ("class Bill(BaseModel):\n    _fee: int = -17", "Bill()._fee", ""),
    "alias": ('class Bill(BaseModel):\n    n: int = Field(1, alias="-17")', "Bill().model_dump(by_alias=True)", ""),
    "getattr": ("import fees", 'getattr(fees, "FEE")', "fees.py"),
    "import by name": ("", 'importlib.import_module("fees").FEE', "fees.py"),
}


@pytest.mark.parametrize("kind", all_but(USED, "listed file"))
def test_what_a_tool_that_reaches_out_depends_on(kind, workshop):
    setup, value, file = USED[kind]
    workshop.write(HEAD + setup + pay(f"return effect() + str({value})") + LOOP)
    workshop.file(file or "notes.txt", "FEE = -17" if file else "")
    workshop.commit()
    workshop.record(replies=PAID).change("def effect", "# A comment.\ndef effect")
    assert workshop.verdict() == "same"
    edit(workshop, "-17", "-18")
    assert workshop.verdict().startswith("unverified: Step 2: The code of `pay` has changed")


def test_a_tool_that_can_run_is_compared_with_the_bases_whatever_it_depends_on(workshop):
    seeding = 'db = sqlite3.connect("", check_same_thread=False)\n'
    seeding += 'for fee in [-17]:\n    db.execute(f"CREATE TABLE t AS SELECT {fee}")'
    body = 'seen.append(1); return str(db.execute("SELECT * FROM t").fetchall())'
    workshop.write(f"{HEAD}seen = []\n{seeding}{pay(body)}{LOOP}").commit()
    workshop.record(replies=PAID).change("def effect", "# A comment.\ndef effect")
    assert workshop.verdict() == "same"
    edit(workshop, "-17", "-18")
    assert workshop.verdict().startswith("diverged: Step 2: `tools` left another value")
    assert "-18" in workshop.fork()["values"]["messages"][2]["content"]


@pytest.mark.full
@pytest.mark.parametrize("value", ["uuid.uuid4()", "time.time()", "random.random()", "next(COUNT)", "object()", "HERE"])
def test_a_tool_whose_result_varies_is_not_taken_for_a_changed_one(value, workshop):
    workshop.write(f"{HEAD}COUNT = iter(range(99)){pay(f'return str({value})')}{LOOP}").commit()
    workshop.record(replies=[PAID[0], *PAID]).change("def effect", "# A comment.\ndef effect")
    assert workshop.verdict() == "same"


def agent(middleware, body="return effect() + ' to 4111'"):
    return f"{pay(body)}{middleware}\ngraph = create_agent(chat(), [pay], middleware=[layer])"


def around(kind, *lines):
    return f"@wrap_{kind}_call\ndef layer(request, handler):\n" + "".join(f"    {line}\n" for line in lines)


DOWN = 'effect(); raise TimeoutError("down")'
REPLY = """
def think(state):
    reply = chat().invoke("Go")
    {}
    return {{"messages": [reply]}}
graph = chain(think)
"""
HIDE = 'reply.content = reply.content.replace("4111", "****")'
CAUGHT = 'except Exception: return ToolMessage("Sorry", tool_call_id=request.tool_call["id"])'
TAGGED = 'return ToolMessage(f"<r>{handler(request).content}</r>", tool_call_id=request.tool_call["id"])'
LEFT_OUT = {
    "a redaction of a reply": (REPLY.format(HIDE), HIDE, "", "unverified"),
    "a redaction of a result": (
        agent(around("tool", "reply = handler(request)", HIDE, "return reply")),
        "[layer]",
        "[]",
        "unverified",
    ),
    "middleware for replies": (
        agent(around("model", "reply = handler(request).result[0]", HIDE, "return reply")),
        "[layer]",
        "[]",
        "unverified",
    ),
    "a frame around a result": (agent(around("tool", TAGGED)), "<r>", "<q>", "diverged"),
    "an except": (
        agent(around("tool", "try: return handler(request)", CAUGHT), DOWN),
        "Exception",
        "KeyError",
        "unverified",
    ),
    "a retry's handling": (
        agent("layer = ToolRetryMiddleware(max_retries=0)", DOWN),
        "(max_retries=0)",
        "(max_retries=0, on_failure='error')",
        "unverified",
    ),
    "a check by the model": (REPLY.format('chat().invoke("Safe?")'), 'chat().invoke("Safe?")', "", "diverged"),
    "steps": (
        f"{pay('return effect()')}{LOOP}graph = graph.compile().with_config(recursion_limit=50)",
        "=50",
        "=2",
        "diverged",
    ),
    "an argument check": (
        "class Given(BaseModel):\n    cents: int = Field(le=100)"
        + pay("return effect()", "@tool(args_schema=Given)")
        + LOOP,
        "le=100",
        "le=1",
        "diverged",
    ),
}


@pytest.mark.parametrize("what", all_but(LEFT_OUT, "a redaction of a reply", "a frame around a result", "an except"))
def test_what_todays_code_leaves_out(what, workshop):
    code, old, new, verdict = LEFT_OUT[what]
    workshop.write(HEAD + code).commit()
    workshop.record(replies=PAID if "pay" in code else ["Card 4111", "Yes"]).change(
        "def effect", "# A comment.\ndef effect"
    )
    assert workshop.verdict().startswith("same")
    workshop.change(old, new)
    assert workshop.verdict().startswith(verdict)


def test_a_node_that_passes_the_reply_on_may_be_tidied(workshop):
    workshop.write(REPLY.format("print(len(state))")).commit()
    workshop.record().change("print(len(state))", "")
    assert workshop.verdict() == "same"


@pytest.mark.parametrize("inputs", [["hello"], pytest.param(["hello", None], marks=pytest.mark.full)])
def test_a_breakpoint_that_is_gone(inputs, workshop):
    workshop.write(f'{pay("return effect()")}{LOOP}graph = graph.compile(interrupt_before=["tools"])').commit()
    workshop.record(*inputs, replies=PAID).change('interrupt_before=["tools"]', "")
    assert workshop.verdict() == "diverged: Step 2: The run no longer waits before `tools`."


def test_a_question_that_was_answered_and_is_gone(workshop):
    workshop.write(pay('interrupt("Sure?"); return "Paid"') + LOOP).commit()
    test = workshop.export(workshop.record("hello", Command(resume="yes"), replies=PAID).fork(follow=True))
    assert test() == []
    workshop.change('interrupt("Sure?"); ', "")
    assert workshop.verdict().startswith("diverged: Step 2: `tools` no longer stops to ask.")
    assert "no longer stops to ask" in test()[0]


def test_other_arguments_of_a_task_that_cannot_run(workshop):
    workshop.write("""
        from langgraph.func import entrypoint, task

        @task
        def send(cents):
            return effect()

        @entrypoint()
        def graph(given):
            return send(100).result()
    """).commit()
    workshop.record().change("def effect", "# A comment.\ndef effect")
    assert workshop.verdict() == "same: Copied, not run: send."
    workshop.change("send(100)", "send(999)")
    assert workshop.verdict().startswith("unverified")


def test_another_model_in_the_env_file(workshop, monkeypatch):
    monkeypatch.setenv("MODEL", "small")
    workshop.write(REPLY.replace("chat()", 'chat(model=os.environ["MODEL"])').format(""))
    workshop.commit()
    workshop.record().file(".env", "MODEL=small")
    assert workshop.verdict() == "same"
    workshop.file(".env", "MODEL=large")
    assert "`.env` now names the model `large`, where `small` answered" in workshop.verdict()


def prompted_by(workshop, path):
    workshop.write(
        HEAD + REPLY.replace('"Go"', f"(HERE / {path!r}).read_text()").format(""), a__txt="Help", b__txt="Refuse"
    )


@pytest.mark.full
def test_a_prompt_that_was_moved_into_place(workshop):
    prompted_by(workshop, "a.txt")
    workshop.commit()
    workshop.record().git("mv", "-f", "b.txt", "a.txt")
    assert "+Refuse" in workshop.replay()["diff"]


@pytest.mark.full
def test_a_prompt_behind_a_link(workshop):
    prompted_by(workshop, "current.txt")
    (workshop.folder / "current.txt").symlink_to("a.txt")
    workshop.commit()
    workshop.record().change("Help", "Refuse", "a.txt")
    assert "+Refuse" in workshop.replay()["diff"]


@pytest.mark.full
def test_a_prompt_outside_the_projects_folder(workshop):
    prompted_by(workshop, "../a.txt")
    (workshop.folder / "service").mkdir()
    shutil.move(workshop.folder / "agent.py", workshop.folder / "service")
    workshop.commit()
    workshop.folder /= "service"
    assert workshop.record().verdict() == "same: Copied, not run: think."
    workshop.change("Help", "Refuse", "../a.txt")
    assert workshop.verdict().startswith("unverified: Step 1: `think` uses `a.txt`")


def test_an_exported_test_notices_a_prompt_without_any_base(workshop):
    prompted_by(workshop, "a.txt")
    test = workshop.export(workshop.record().fork())
    workshop.change("def effect", "# A comment.\ndef effect")
    assert test() == []
    workshop.change("Help", "Refuse", "a.txt")
    assert "asks the model has changed" in test()[0]
