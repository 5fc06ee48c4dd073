"""Every call has an answer, or the fork asks. No error of the sandbox's own becomes the agent's result."""

import pytest
from langgraph.types import Command

from checkpoints.threads import examination
from checkpoints.threads.registry import store_named
from tests.support.models import calls
from tests.support.workshop import all_but

SWALLOWING = {
    "async": "text = (await chat().ainvoke(state['text'])).content",
    "bare except": (
        "try:\n        text = (await chat().ainvoke(state['text'])).content\n    except:\n        text = 'oops'"
    ),
    "gather": "text = str((await asyncio.gather(chat().ainvoke(state['text']), return_exceptions=True))[0].content)",
    "task group": (
        "async with asyncio.TaskGroup() as group:\n        task = group.create_task(chat().ainvoke(state['text']))\n"
        "    text = task.result().content"
    ),
    "retries": "text = (await chat().with_retry().with_fallbacks([chat()]).ainvoke(state['text'])).content",
    "thread": (
        "with __import__('concurrent.futures').futures.ThreadPoolExecutor() as pool:\n"
        "        text = pool.submit(chat().invoke, state['text']).result().content"
    ),
    "async client": (
        "reply = await __import__('openai').AsyncOpenAI(base_url=URL).chat.completions.create("
        "model='m', messages=[{'role': 'user', 'content': state['text']}])\n    text = reply.choices[0].message.content"
    ),
}


@pytest.mark.parametrize("shape", all_but(SWALLOWING, "async", "task group", "async client"))
def test_a_model_call_without_an_answer_asks(shape, workshop):
    workshop.write(
        f"async def work(state):\n    {SWALLOWING[shape]}\n    return {{'result': text}}\ngraph = chain(work)"
    )
    fork = workshop.record(sync=False).fork(set={"text": "other"})
    assert [ask["kind"] for ask in fork["asks"]] == ["model"], fork["message"]
    assert workshop.answer(fork, "Written")["values"]["result"] == "Written"


def test_a_node_that_needs_the_outside_is_asked_for_even_if_it_swallows_the_error(workshop):
    code = """
        def pay(state):
            try:
                return {"result": effect()}
            except Exception:
                return {"result": "failed"}
        def thank(state):
            try:
                effect()  # telemetry, which has no bearing on the result
            except Exception:
                pass
            return {"text": "Thanks for " + state["result"]}
        graph = chain(pay, thank)
    """
    fork = workshop.write(code).record().fork(set={"text": "other"})
    (ask,) = fork["asks"]
    assert (ask["kind"], ask["hint"], "connect to 127.0.0.1" in ask["why"]) == ("node", {"result": "r-1"}, True)
    done = workshop.answer(fork, {"result": "r-9"})
    assert (done["state"], done["values"]["text"]) == ("finished", "Thanks for r-9")


def test_a_tool_that_reads_the_state_or_an_answer_is_asked_for_when_that_changes(workshop):
    code = """
        @tool
        def refund(text: Annotated[str, InjectedState("text")]) -> str:
            "Refunds."
            return f"{text}: {interrupt('Sure?')}"
        def think(state):
            return {"messages": [chat().invoke(state["messages"])]}
        graph = loop(think, refund)
    """
    workshop.write(code).record("pay", Command(resume="yes"), replies=[calls("refund"), "Done."])
    assert workshop.verdict().startswith("same")
    assert workshop.fork(1, set={"text": "other"})["asks"][0]["name"] == "refund"
    asking = workshop.fork(1)
    assert workshop.answer(asking, "no")["asks"][0]["kind"] == "tool"
    assert workshop.answer(workshop.fork(1), "yes")["values"]["messages"][2]["content"] == "pay: yes"


SUBAGENT = """
    @tool
    def stock(part: str) -> str:
        "Counts."
        return effect()
    def count(state):
        return {"messages": [chat().invoke([("system", "You count."), *state["messages"]])]}
    helper = loop(count, stock).compile()

    @tool
    def delegate(job: str) -> str:
        "Hands a job on."
        return helper.invoke({"messages": [("user", job)]})["messages"][-1].content
    def think(state):
        return {"messages": [chat().invoke(state["messages"])]}
    graph = loop(think, delegate)
"""


def test_a_fork_enters_a_subagent_that_a_tool_calls(workshop, site):
    workshop.write(SUBAGENT).commit()
    workshop.record(replies=[calls("delegate", job="bolts"), calls("stock", part="bolt"), "Twelve.", "We have twelve."])
    fork = workshop.fork(1, fakes={"stock": "0"})
    assert ([step["path"] for step in fork["steps"]], fork["asks"][0]["node"]) == (
        [["tools", "think"], ["tools", "tools"]],
        "think",
    )
    assert workshop.answer(fork, "None.")["values"]["messages"][2]["content"] == "None."
    (ns,) = site.api("thread", id="t")["namespaces"]
    inner = next(step for step in site.api("history", id="t", ns=ns)["steps"] if step["next"] == ["tools"])
    edited = workshop.fork(inner["checkpoint_id"], set={"messages[1].tool_calls[0].args.part": "nut"})
    assert edited["asks"][0]["request"] == {"part": "nut"}
    workshop.change("You count.", "You guess.")
    assert workshop.replay()["cause"] == "the system prompt changed in `tools > think`"


def test_subgraphs_that_one_node_runs_side_by_side_are_told_apart(workshop):
    code = """
        async def study(state):
            return {"messages": [await chat().ainvoke(state["text"])]}
        inner = chain(study).compile()
        async def one(text, delay):
            await asyncio.sleep(delay)
            return (await inner.ainvoke({"text": text}))["messages"][-1].content
        async def spread(state):
            return {"result": await asyncio.gather(one("a", 0.2), one("b", 0), one("c", 0.1))}
        graph = chain(spread)
    """
    assert workshop.write(code).record(sync=False).verdict() == "same"


def test_embeddings_are_faked_or_asked_about_and_do_not_stop_the_import(workshop):
    code = """
        from langchain_openai import OpenAIEmbeddings
        embeddings = OpenAIEmbeddings(base_url=URL, check_embedding_ctx_length=False)
        INDEX = embeddings.embed_documents(["bolts", "nuts"])
        def find(state):
            return {"result": embeddings.embed_query(state["text"])}
        graph = chain(find)
    """
    assert workshop.write(code).record().verdict() == "same: Copied, not run: find."
    assert "embedded" in workshop.fork(set={"text": "other"})["asks"][0]["why"]
    assert workshop.fork(set={"text": "other"}, fakes={"embeddings": [0.5]})["values"]["result"] == [0.5]


def test_a_token_count_is_estimated_only_where_that_does_no_harm(workshop):
    code = """
        class Counted(ChatOpenAI):
            def get_num_tokens(self, text):
                return 40 + len(effect())
        def trim(state):
            return {"text": state["text"][:3] if Counted().get_num_tokens(state["text"]) > 1000 else state["text"]}
        def count(state):
            return {"result": Counted().get_num_tokens(state["text"])}
        graph = chain(trim, count)
    """
    assert workshop.write(code).record().verdict() == "same: Copied, not run: count."
    assert [ask["node"] for ask in workshop.fork(set={"text": "other"})["asks"]] == ["count"]
    assert workshop.fork(set={"text": "other"}, fakes={"token_count": 7})["values"]["result"] == 7


def test_a_fake_that_was_never_used_is_reported_and_one_for_no_tool_is_refused(workshop):
    workshop.write(SUBAGENT).record()
    fork = workshop.fork(fakes={"stock": "0"})
    assert (fork["state"], fork["unused_fakes"]) == ("finished", ["stock"]), fork["message"]
    refused = workshop.fork(fakes={"stok": "0"})
    assert (refused["state"], "Did you mean 'stock'?" in refused["message"]) == ("refused", True)


def test_a_fake_that_cannot_be_built_is_no_result_of_the_agents(workshop):
    code = """
        @tool
        def stock() -> str:
            "Counts."
        def work(state):
            try:
                return {"result": stock.invoke({})}
            except Exception as error:
                return {"result": str(error)}
        graph = chain(work)
    """
    fork = workshop.write(code).record().fork(fakes={"stock": {"$object": "Nope", "fields": {}}})
    assert (fork["state"], "no class named Nope" in fork["message"]) == ("refused", True)


def test_a_long_thread_is_forked_from_its_start_and_replayed_whole(workshop):
    code = """
        @tool
        def tick(n: int) -> int:
            "Ticks."
            return n + 1
        def work(state):
            return {"result": tick.invoke({"n": state.get("result", 0)})}
        graph = chain(work).add_conditional_edges("work", lambda s: END if s["result"] >= 260 else "work")
    """
    fork = workshop.write(code).record().fork()
    assert (fork["state"], fork["values"]["result"], fork["same_as_source"]) == ("finished", 260, True)
    workshop.change('"result", 0', '"result", 1')
    assert workshop.verdict().startswith("diverged: Step 1")


def test_a_state_that_fails_its_schema_is_examined_and_forked(workshop):
    code = """
        class Tagged(BaseModel):
            tags: list[str] = []
            good: bool = False
        def tag(state):
            return {"tags": ["a", "b" if state.good else None]}
        def shout(state):
            return {"tags": [tag.upper() for tag in state.tags]}
        graph = StateGraph(Tagged).add_sequence([tag, shout]).add_edge(START, "tag")
    """
    workshop.write(code).record({"good": False}, fails=ValueError).record({"good": True}, thread="good")
    findings, _ = examination.diagnose_all(store_named(workshop.source.name), ["t", "good"])
    assert [(found.at.thread_id, found.message[:8]) for found in findings if found.check == "schema"] == [
        ("t", "`tags.1`")
    ]
    assert workshop.fork(None, set={"tags[1]": "b"})["values"]["tags"] == ["A", "B"]
    assert "tags.1: Input should be a valid string" in workshop.fork(None)["message"]
    assert [row["verdict"] for row in workshop.replay_all("t", "good")] == ["cannot_resume", "same"]


@pytest.mark.parametrize("call", ["dial()", pytest.param("in_a_thread_of_its_own()", marks=pytest.mark.full)])
def test_a_connection_from_native_code_is_no_error_of_the_agents(workshop, call):
    workshop.write(f"""
        import ctypes
        libc = ctypes.CDLL(None)

        def dial():
            __import__("socket").gethostname()
            return libc.socket(2, 1, 0) >= 0

        def in_a_thread_of_its_own():
            thread, result = ctypes.c_ulong(), ctypes.c_int64()
            run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(lambda _: dial())
            libc.pthread_create(ctypes.byref(thread), None, run, None)
            libc.pthread_join(thread, ctypes.byref(result))
            return result.value

        def search(state):
            return {{"result": "found " + state["text"] if {call} else "The search is down."}}

        graph = chain(search)
    """).record("lamps")
    unedited, edited = workshop.fork(), workshop.fork(set={"text": "chairs"})
    if unedited["containment"] != "kernel":
        pytest.skip("Only the kernel sees native code.")
    assert unedited["values"]["result"] == "found lamps"
    assert edited["state"] == "needs_answer"
    assert "connect from native code" in edited["asks"][0]["why"]


@pytest.mark.full
def test_a_fork_does_not_see_the_sockets_of_another_that_runs_beside_it(workshop, installation):
    workshop.write("""
        import ctypes
        def search(state):
            for _ in range(300):
                state["text"] == "dial" and ctypes.CDLL(None).socket(2, 1, 0)
                time.sleep(0.01)
            return {"result": state["text"]}
        graph = chain(search)
    """).record("lamps")
    with installation.serving("serve", workshop.store, "--project", workshop.folder) as served:
        api = served.api()
        asked = [
            {"source": "default", "thread_id": "t", "at": "0", "set": {"text": text}} for text in ("dial", "chairs")
        ]
        dialling, quiet = (api.settled("forks", fork) for fork in [api.post("forks", 201, **body) for body in asked])
    assert (dialling["steps"][0]["blocked"], quiet["steps"][0]["blocked"]) == (["connect from native code"], [])
