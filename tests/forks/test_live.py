"""A live fork asks the model, and changes nothing at the provider."""

import pytest

from agentdebug.config import LiveConfig
from checkpoints.forks.inputs import live_requests

AGENT = """
    from langchain_openai import AzureChatOpenAI
    {model}
    def think(state):
        return {{"messages": [model.invoke([("system", "Help."), state["text"]])]}}
    graph = chain(think)
"""


@pytest.fixture
def live(workshop):
    workshop.sandbox.live = LiveConfig(workshop.provider.url, "the-key")
    return workshop


def asked(workshop, model, **choices):
    """A fork whose request is new. The thread itself was made without a call."""
    workshop.write("def think(state):\n    pass\ngraph = chain(think)").record()
    workshop.write(AGENT.format(model=f"model = {model}")).provider.replies[:] = ["Live."]
    return workshop.fork(live={}, **choices)


def test_streaming_works_and_keeps_the_finish_reason_after_a_busy_provider(live):
    live.provider.statuses[:] = [429, 529]
    fork = asked(live, "chat(streaming=True)")
    reply = fork["values"]["messages"][-1]
    assert (reply["content"], reply["response_metadata"]["finish_reason"]) == ("Live.", "stop")
    assert (len(live.provider.bodies), fork["live_calls"]) == (3, 1)


def test_azure_keeps_its_deployment_version_and_key_header(live):
    azure = "AzureChatOpenAI(azure_endpoint='https://a.test', azure_deployment='d1', api_version='v7')"
    assert asked(live, azure)["values"]["messages"][-1]["content"] == "Live."
    (request,) = live.provider.requests
    seen = request.path, request.query, request.headers["api-key"], request.headers["Authorization"]
    assert seen == ("/openai/deployments/d1/chat/completions", {"api-version": "v7"}, "the-key", None)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ("chat(use_responses_api=True).bind(conversation='conv_1')", "`conversation`"),
        ("chat().bind(web_search_options={})", "`web_search_options`"),
        (
            "__import__('langchain_google_genai').ChatGoogleGenerativeAI(model='gemini', base_url=URL)",
            "cannot be asked live",
        ),
    ],
)
def test_what_could_change_the_provider_or_cannot_be_relayed_is_asked_for(model, why, live):
    fork = asked(live, model)
    assert (why in fork["asks"][0]["why"], live.provider.requests) == (True, []), fork["asks"][0]["why"]
    assert live.answer(fork, "Written")["values"]["messages"][-1]["content"] == "Written"


def test_the_provider_stores_nothing_and_tools_that_the_client_runs_are_offered(live):
    asked(live, "chat(store=True, extra_body={'metadata': {'a': 'b'}})")
    assert not live.provider.bodies[0].keys() & {"store", "metadata"}
    assert live_requests.unstored("/responses", {"input": "a"})["store"] is False
    assert live_requests.objection("/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}) == ""
    assert "web_search" in live_requests.objection("/messages", {"tools": [{"type": "web_search_20250305"}]})


def test_a_live_reply_in_blocks_is_used_again_after_a_question(live):
    code = """
        class Plan(BaseModel):
            steps: int
        def think(state):
            reply = chat(output_version="v1").with_structured_output(Plan).invoke(state["text"])
            return {"result": [reply.steps, interrupt("Go?")]} if state["text"] == "new" else {}
        graph = chain(think)
    """
    live.write(code).record(replies=['{"steps": 1}']).provider.replies[:] = ['{"steps": 2}']
    done = live.answer(live.fork(set={"text": "new"}, live={}), "yes")
    assert (done["values"]["result"], done["live_calls"]) == ([2, "yes"], 1)


def test_a_live_replay_asks_only_where_the_request_has_changed(live):
    live.write(AGENT.format(model="model = chat()")).commit()
    live.record(replies=["Yes."]).provider.bodies.clear()
    assert (live.verdict(live=True), live.provider.bodies) == ("same", [])
    live.change("Help.", "Refuse.")
    live.provider.replies[:] = ["Yes.", "No."]
    assert live.verdict(live=True).endswith("The live model's reply led to the same result.")
    result = live.replay(live=True)
    assert (result["verdict"], result["cause"]) == ("diverged", "the system prompt changed in `think`")
    assert "+Refuse." in result["diff"]
