"""Any project loads unmodified, and one that cannot says why."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdebug.core.errors import BadInput
from agentdebug.launcher.placeholders import with_placeholders
from tests.support.models import calls
from tests.support.workshop import all_but

GREET = "def greet(state):\n    return {'result': 'hello'}\n"
SHAPES = {
    "a factory": "def build(checkpointer):\n    return chain(greet).compile(checkpointer)",
    "a class": "class Agent:\n    def __init__(self):\n        self.app = chain(greet).compile()",
    "an async method": "class Agent:\n    async def create(self):\n        return chain(greet).compile()",
    "a lifespan": (
        "from contextlib import asynccontextmanager\nfrom langgraph.checkpoint.postgres.aio import AsyncPostgresSaver\n"
        "from langgraph.store.postgres import AsyncPostgresStore\nfrom psycopg_pool import AsyncConnectionPool\n"
        "@asynccontextmanager\nasync def lifespan(app):\n"
        "    async with AsyncConnectionPool('') as pool, AsyncPostgresStore.from_conn_string('host=db') as store:\n"
        "        await (saver := AsyncPostgresSaver(pool)).setup()\n        await store.setup()\n"
        "        app.state.graph = chain(greet).compile(saver, store=store)\n        yield"
    ),
    "a connection": (
        "import psycopg\nfrom langgraph.checkpoint.postgres import PostgresSaver\n"
        "def build():\n    connection = psycopg.connect('host=db', autocommit=True)\n"
        "    connection.execute('CREATE TABLE t ()')\n    PostgresSaver(connection).setup()\n"
        "    return chain(greet).compile(PostgresSaver(connection))"
    ),
}


@pytest.mark.parametrize("shape", all_but(SHAPES, "a factory", "a lifespan"))
def test_the_graph_is_found_in_the_source(shape, workshop):
    workshop.write(f"{GREET}def other(state):\n    pass\ndecoy = chain(other).compile()\n{SHAPES[shape]}")
    assert workshop.record(graph="chain(greet)").verdict() == "same"


def test_a_graph_is_named_by_an_expression(workshop):
    workshop.write(f"{GREET}def make(name):\n    return chain(globals()[name])").record(graph="make('greet')")
    for reference in ("agent:make('greet')", "./agent.py:make({'a': 'greet'}['a']).compile()"):
        workshop.options["graph"] = reference
        assert workshop.verdict() == "same"
    for reference, problem in (("nope", "no graph 'nope'"), ("agent:make(", "not a Python expression")):
        workshop.options["graph"] = reference
        with pytest.raises(BadInput, match=problem):
            workshop.verdict()


def test_the_only_graph_is_not_taken_if_it_does_not_fit_and_a_threads_text_is_no_expression(workshop):
    workshop.write(f"{GREET}graph = StateGraph(MessagesState).add_node('other', greet).add_edge(START, 'other')")
    workshop.file("langgraph.json", json.dumps({"graphs": {"only": "./agent.py:graph"}}))
    workshop.record(
        graph="StateGraph(State).add_node(greet).add_edge(START, 'greet')", metadata={"graph_id": "agent:chain(greet)"}
    )
    verdict = workshop.verdict()
    assert verdict.startswith(
        "cannot_load: No graph of the project has this thread's nodes (greet). Tried: ./agent.py:graph has other"
    )
    assert "--graph './agent.py:graph'" in verdict


def test_twins_are_told_apart_by_the_threads_metadata_or_not_at_all(workshop):
    workshop.write(
        f"{GREET}sales = chain(greet).compile()\n{GREET.replace('hello', 'bye')}billing = chain(greet).compile()"
    )
    workshop.record(graph="billing", metadata={"agent": "billing"}).record(graph="billing", thread="u")
    assert workshop.verdict() == "same"
    assert "Choose with --graph './agent.py:sales' or --graph './agent.py:billing'" in workshop.verdict("u")


def test_neither_the_smaller_nor_the_declared_graph_is_taken_on_a_guess(workshop):
    larger = 'billing = chain(greet).add_node("rare", lambda state: None).compile()'
    workshop.write(f"{GREET}sales = chain(greet).compile()\n{GREET}{larger}")
    workshop.record(graph="billing").record(graph="billing", thread="billing-1")
    assert "It is not clear which graph" in workshop.verdict()
    workshop.file("langgraph.json", json.dumps({"graphs": {"sales": "./agent.py:sales"}}))
    assert workshop.replay("billing-1")["graph"] == "./agent.py:billing"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import missing_library", "name the agent's own interpreter with --python"),
        ("REGION = os.environ['REGION']", "If REGION is an environment variable"),
        ("RATES = effect()", "The sandbox stopped it when it tried to connect to 127.0.0.1"),
        ("def broken(:", "Fix that"),
    ],
)
def test_a_project_that_cannot_load_names_the_line_and_what_to_do(line, advice, workshop):
    workshop.write(f"{GREET}graph = chain(greet)").commit()
    workshop.record().change("graph =", f"{line}\ngraph =")
    verdict = workshop.verdict()
    assert verdict.startswith("cannot_load") and "At agent.py, line " in verdict and advice in verdict, verdict


def test_the_project_gets_its_own_variables_without_secrets_and_no_others(workshop):
    code = """
        from dotenv import dotenv_values
        def look(state):
            names = ["REGION", "STRIPE_KEY", "DB_URL", "OPENAI_API_KEY", "NEEDED_TOKEN", "LANGSMITH_TRACING"]
            chat()
            return {"result": [*map(os.getenv, names), dict(dotenv_values(".env.local"))]} if state["text"] else {}
        if os.getenv("AGENTDEBUG_SANDBOX") and not os.getenv("NEEDED_TOKEN"):
            raise ValueError("NEEDED_TOKEN is not set")
        graph = chain(look)
    """
    workshop.write(code).file(
        ".env", "REGION=eu\nSTRIPE_KEY=sk_live_canary12\nDB_URL=postgresql://ana:canary@db/shop\nLANGSMITH_TRACING=true"
    )
    workshop.file(".env.local", "GITHUB_PAT=canary\nMODEL='it\\'s'")
    seen = workshop.record("").fork(set={"text": "look"})
    assert seen["values"]["result"] == [
        *("eu", "sk_live_unused00", "postgresql://ana:unused@db/shop", None, "unused", "false"),
        {"GITHUB_PAT": "unused", "MODEL": "it's"},
    ]


SECRETS = st.from_regex(r"[a-z]{3}[0-9]{3}[A-Za-z0-9]{14,30}", fullmatch=True)
PLACES = ["{}", "https://u:{}@h/p", "https://{}@h/1", "https://h/hooks/{}", "https://h/?sig={}", "host=h password={}"]


@given(SECRETS, st.sampled_from(["MODEL", "X_URL", "A_KEY", "pat"]), st.sampled_from([*PLACES, '{{"k": "{}"}}']))
def test_no_secret_is_left_in_a_variable(secret, name, place):
    assert secret not in with_placeholders({name: place.format(secret)})[name]


def test_settings_are_left_as_they_are():
    kept = {"MAX_TOKENS": "2000", "MODEL": "claude-sonnet-4-5-20250929", "URL": "http://h:1/v1", "EMPTY_KEY": ""}
    assert with_placeholders(kept) == kept
    assert not {"hunter", "1234"} & set(
        with_placeholders({"DB_PASS": "hunter", "PIN": "1234", "DB_PASSWORD": "1234"}).values()
    )


def test_log_folders_and_files_go_to_scratch(workshop):
    code = """
        import logging, pathlib, sqlite3
        LOGS = pathlib.Path(__file__).parent / "logs" / "today"
        LOGS.mkdir(parents=True, exist_ok=True)
        log = logging.Logger("agent")
        log.addHandler(logging.FileHandler(LOGS / "agent.txt", delay=True))
        sqlite3.connect(LOGS.parent / "cache.db").execute("CREATE TABLE IF NOT EXISTS t (a)")
        def greet(state):
            log.warning("hello")
            return {"result": LOGS.is_dir()}
        graph = chain(greet)
    """
    shutil.rmtree(workshop.write(code).record().folder / "logs")
    fork = workshop.fork(set={"text": "other"})
    assert (fork["values"]["result"], fork["steps"][0]["blocked"], (workshop.folder / "logs").exists()) == (
        True,
        [],
        False,
    )


def test_a_context_gets_its_defaults_and_one_without_any_is_asked_for(workshop):
    code = """
        class Settings(BaseModel):
            greeting: str = "hello"
        def greet(state, runtime):
            return {"result": runtime.context.greeting}
        graph = StateGraph(State, context_schema=Settings).add_node(greet).add_edge(START, "greet")
    """
    assert workshop.write(code).record(context={}).verdict() == "same"
    workshop.change('greeting: str = "hello"', "greeting: str")
    assert workshop.verdict().startswith("cannot_load: The graph needs a runtime context")
    workshop.sandbox.context = {"greeting": "hello"}
    assert workshop.verdict() == "same"


MCP_SERVER = """
    from mcp.server.fastmcp import FastMCP
    server = FastMCP("parts")
    server.tool(name="stock")(lambda part: "12")
    server.tool(name="price")(lambda part: "3")
    server.run()
"""


@pytest.mark.full
def test_the_tools_of_an_mcp_server_are_rebuilt_from_each_threads_calls(workshop, tmp_path):
    code = """
        import sys
        from langchain_mcp_adapters.client import MultiServerMCPClient
        command = {"command": sys.executable, "args": [os.path.join(os.path.dirname(__file__), "server.py")]}
        tools = asyncio.run(MultiServerMCPClient({"parts": {"transport": "stdio", **command}}).get_tools())
        def think(state):
            return {"messages": [chat().bind_tools(tools).invoke(state["messages"])]}
        graph = loop(think, *tools)
    """
    workshop.write(code, server__py=MCP_SERVER)
    workshop.install("langgraph", "langgraph-checkpoint-sqlite", "langchain-openai", "langchain-mcp-adapters", "mcp<2")
    for tool in ("stock", "price"):
        workshop.record_apart(tool, [calls(tool, part="bolt"), "Done."])
    assert [(row["verdict"], row["detail"]) for row in workshop.replay_all("stock", "price")] == [("same", "")] * 2
    assert workshop.fork(1, "stock", fakes={"stock": "0"})["values"]["messages"][2]["content"] == "0"


def test_tools_that_a_plain_server_lists_are_rebuilt(workshop):
    code = """
        from langchain_core.tools import StructuredTool
        listed = requests.get(URL + "/tools").json()["tools"]
        tools = [StructuredTool.from_function(lambda part: effect(), name=t["name"], description="A") for t in listed]
        def think(state):
            return {"messages": [chat().invoke(state["messages"])]}
        graph = loop(think, *tools)
    """
    assert workshop.write(code).record(replies=[calls("stock", part="bolt")]).verdict() == "same"


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("DB", "app:{}@tcp(db:3306)/x"),
        ("DB", "scott/{}@db:1521/x"),
        ("OPENAIKEY", "{}"),
        ("ACCESSTOKEN", "{}"),
        ("ADMIN_CREDS", "a:{}"),
    ],
)
def test_a_password_that_reads_like_a_word_is_a_secret_too(name, form):
    assert "Hunter" not in with_placeholders({name: form.format("Hunter-Two")})[name]
