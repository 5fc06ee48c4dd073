"""Replies that the thread keeps only as text or as a parsed object are inferred, so those nodes really run."""

import json

import pytest
from langgraph.types import Command

from tests.support.models import calls
from tests.support.workshop import all_but

CLIENT = "from openai import OpenAI\nclient = OpenAI(base_url=URL)\n"
ASK = 'client.chat.completions.create(model="small", messages=[{"role": "user", "content": "Please " + state["text"]}]'
VERDICT = """
class Verdict(BaseModel):
    reasoning: str
    urgent: bool
    level: Literal["low", "high"]
    topics: list[str]
"""
FILLED = {"reasoning": "Because.", "urgent": True, "level": "high", "topics": ["a", "b"]}
PROMPT = '"Please " + state["text"]'
NODES = {
    "template": (f'return {{"result": "Title: " + chat().invoke({PROMPT}).content.strip() + "!"}}', ["Bolts"]),
    "bare client": (f'return {{"result": {ASK}).choices[0].message.content}}', ["Bolts"]),
    "bare stream": (
        f'return {{"result": "".join(c.choices[0].delta.content or "" for c in {ASK}, stream=True))}}',
        ["Bolts"],
    ),
    "bare message": (
        f'return {{"result": [{ASK}).choices[0].message.model_dump()]}}',
        [calls("stock", part="bolt")],
    ),
    "json": (
        f'j = json.loads(chat().invoke({PROMPT}).content); return {{"result": j["score"], "text": j["why"]}}',
        ['{"score": 7, "why": "good"}'],
    ),
    "lines": (f'return {{"result": chat().invoke({PROMPT}).content.splitlines()}}', ["one\ntwo"]),
    "decision": (f'return {{"result": "approved" in chat().invoke({PROMPT}).content}}', ["It is approved."]),
    "structured": (
        f"v = chat().with_structured_output(Verdict).invoke({PROMPT});"
        ' return {"result": [t.upper() for t in v.topics] if v.urgent and v.level == "high" else None}',
        [json.dumps(FILLED)],
    ),
    "forced tool": (
        f'return {{"result": chat().with_structured_output(Verdict, method="function_calling").invoke({PROMPT})}}',
        [calls("Verdict", **FILLED)],
    ),
    "two in a row": (
        f'draft = chat().invoke({PROMPT}).content; return {{"messages": [chat().invoke("Polish " + draft)]}}',
        ["Draft", "Final"],
    ),
    "side by side": (
        f'return {{"result": [r.content for r in chat().batch([{PROMPT} + n for n in "123"])]}}',
        ["A", "B", "C"],
    ),
    "wrapped": (f'return {{"messages": [AIMessage("Re: " + chat().invoke({PROMPT}).content)]}}', ["Bolts"]),
    "timed": (
        f"began = time.perf_counter(); text = chat().invoke({PROMPT}).content; time.sleep(0.05);"
        ' return {"result": [text, round(time.perf_counter() - began, 2)]}',
        ["Bolts"],
    ),
}


@pytest.mark.parametrize("shape", all_but(NODES, "template", "bare client", "structured", "side by side"))
def test_the_node_runs_and_a_changed_prompt_shows(shape, workshop):
    body, replies = NODES[shape]
    workshop.write(f"{CLIENT}{VERDICT}\ndef work(state):\n    {body}\ngraph = chain(work)").commit()
    workshop.record(replies=replies)
    assert workshop.verdict() == "same: Run on inferred replies: work."
    workshop.change("Please ", "Kindly ")
    result = workshop.replay()
    assert (result["verdict"], "+Kindly hello" in result["diff"]) == ("needs_answer", True), result


def test_changed_code_after_an_inferred_reply_is_compared_or_is_unverified(workshop):
    code = (
        'def work(state):\n    return {"result": "Title: " + chat().invoke("Go").content.upper()}\ngraph = chain(work)'
    )
    workshop.write(code).commit()
    workshop.record(replies=["Bolts"])
    workshop.change('"Title: " + ', '"Title:" + " " + "" * len(state) + ')
    assert workshop.verdict().startswith("same")
    workshop.change(".upper()", "")  # the real reply may have been in lower case
    assert workshop.verdict().startswith("unverified")
    workshop.change('"Title:"', '"Name:"')
    assert workshop.verdict().startswith("diverged")


def test_a_dropped_clean_up_of_an_inferred_reply_is_unverified(workshop):
    code = """
        def work(state):
            return {"result": chat().invoke("Go").content.rpartition("</think>")[2]}
        graph = chain(work)
    """
    workshop.write(code).commit()
    workshop.record(replies=["<think>Hm.</think>Bolts"]).change('.rpartition("</think>")[2]', "")
    assert workshop.verdict().startswith("unverified")


def test_a_made_up_part_of_a_reply_never_reaches_a_result(workshop):
    body = 'v = chat().with_structured_output(Verdict).invoke("Go")'
    body += '; return {"result": v.level if state["text"] else v.reasoning}'
    workshop.write(f"{VERDICT}\ndef work(state):\n    {body}\ngraph = chain(work)").record(replies=[json.dumps(FILLED)])
    assert workshop.fork(set={"text": "other"})["values"]["result"] == "high"
    asking = workshop.fork(set={"text": ""})
    assert workshop.answer(asking, FILLED)["values"]["result"] == "Because."


def test_a_router_a_fan_out_and_a_question_run_on_inferred_replies(workshop):
    code = f"""{VERDICT}
def plan(state):
    verdict = chat().with_structured_output(Verdict).invoke("Plan")
    return Command(goto=[Send("draft", {{"text": topic}}) for topic in verdict.topics[:1]])
def draft(state):
    return {{"result": interrupt({{"draft": chat().invoke(state["text"]).content, "id": str(uuid.uuid4())}})}}
def grade(state):
    return "send" if chat().invoke("Good?").content == "yes" else END
def send(state):
    return {{"text": "sent"}}
graph = chain(plan).add_node(draft).add_node(send).add_conditional_edges("draft", grade)
"""
    workshop.write(code).record("go", Command(resume="fine"), replies=[json.dumps(FILLED), "Dear", "Dear", "yes"])
    assert workshop.verdict() == "same: Run on inferred replies: draft, plan."
    fork = workshop.fork()
    assert (fork["state"], fork["asks"][0]["request"]["draft"]) == ("interrupted", "Dear")


@pytest.mark.parametrize("call", ["messages", "messages-stream", "responses", "responses-stream", "gemini"])
def test_a_written_reply_reaches_each_providers_own_client(call, workshop):
    code = """
        def work(state):
            import anthropic, openai
            ask = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Go"}]}
            if state["text"] == "messages":
                return {"result": anthropic.Anthropic().messages.create(**ask).content[0].text}
            if state["text"] == "messages-stream":
                with anthropic.Anthropic().messages.stream(**ask) as stream:
                    return {"result": stream.get_final_text()}
            if state["text"] == "gemini":
                client = __import__("google.genai").genai.Client()
                return {"result": client.models.generate_content(model="m", contents="Go").text}
            if state["text"] == "responses":
                return {"result": openai.OpenAI().responses.create(model="m", input="Go").output_text}
            if state["text"] == "responses-stream":
                with openai.OpenAI().responses.stream(model="m", input="Go") as stream:
                    return {"result": stream.get_final_response().output_text}
        graph = chain(work)
    """
    fork = workshop.write(code).record().fork(set={"text": call})
    assert workshop.answer(fork, "Written")["values"]["result"] == "Written"
