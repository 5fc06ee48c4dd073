"""The doctor reads each provider's way to say that a reply is no good, and leaves good replies alone."""

import json

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from tests.support.chats import exchange, reply
from tests.support.loopback import answering

HALF = "You owe 60 days of notice, and the dep"


def completion(reason, **message):
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": HALF, **message}}
    return {"id": "c1", "object": "chat.completion", "created": 0, "model": "gpt-4o", "choices": [choice]}


def response(reason=None, part=None):
    content = [part or {"type": "output_text", "text": HALF, "annotations": []}]
    output = [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}]
    ending = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {"status": "completed"}
    return {"id": "resp_1", "object": "response", "created_at": 0, "model": "gpt-4o", "output": output, **ending}


def claude(reason, block=None):
    content, usage = [block or {"type": "text", "text": HALF}], {"input_tokens": 9, "output_tokens": 9}
    head = {"id": "m1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    return {**head, "content": content, "stop_reason": reason, "usage": usage}


def gemini(reason, text=HALF):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": reason}]}


CLIENTS = {
    "chat": lambda url: ChatOpenAI(model="gpt-4o", base_url=url, api_key="x"),
    "responses": lambda url: ChatOpenAI(model="gpt-4o", base_url=url, api_key="x", use_responses_api=True),
    "anthropic": lambda url: ChatAnthropic(model="claude-sonnet-4-5", base_url=url, api_key="x", max_tokens=9),
    "gemini": lambda url: ChatGoogleGenerativeAI(model="gemini-2.5-flash", base_url=url, api_key="x"),
}


@pytest.mark.parametrize(
    ("client", "body", "check"),
    [
        ("chat", completion("stop"), None),
        ("chat", completion("length"), "cut-off-reply"),
        ("chat", completion("content_filter", content=None), "filtered-reply"),
        ("chat", completion("stop", content=None, refusal="I cannot help."), "refused-reply"),
        ("responses", response(), None),
        ("responses", response("max_output_tokens"), "cut-off-reply"),
        ("responses", response("content_filter"), "filtered-reply"),
        ("responses", response(part={"type": "refusal", "refusal": "I cannot help."}), "refused-reply"),
        ("anthropic", claude("end_turn"), None),
        ("anthropic", claude("stop_sequence"), None),
        ("anthropic", claude("max_tokens"), "cut-off-reply"),
        ("anthropic", claude("model_context_window_exceeded"), "cut-off-reply"),
        ("anthropic", claude("refusal"), "refused-reply"),
        ("anthropic", claude("end_turn", {"type": "thinking", "thinking": "Hm.", "signature": "s"}), "empty-reply"),
        ("gemini", gemini("STOP"), None),
        ("gemini", gemini("MAX_TOKENS"), "cut-off-reply"),
        ("gemini", gemini("SAFETY", ""), "filtered-reply"),
        ("gemini", gemini("RECITATION", ""), "filtered-reply"),
        ("gemini", gemini("MALFORMED_FUNCTION_CALL", ""), "malformed-reply"),
        ("gemini", {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, "filtered-reply"),
    ],
)
def test_a_reply_as_the_real_client_stores_it(chats, client, body, check):
    with answering(lambda _: (200, body, {"Content-Type": "application/json"})) as server:
        message = CLIENTS[client](server.url).invoke("What do I owe?")
    assert chats.turn("What do I owe?", message).verdicts() == ([f"problem {check}"] if check else [])


@pytest.mark.parametrize(
    ("about", "check"),
    [
        ({"finish_reason": "lengthlength"}, "cut-off-reply"),
        ({"finish_reason": "stopstop"}, None),
        ({"stopReason": "max_tokens"}, "cut-off-reply"),
        ({"stopReason": "guardrail_intervened"}, "filtered-reply"),
        ({"stopReason": "content_filtered"}, "filtered-reply"),
        ({"stopReason": "malformed_tool_use"}, "malformed-reply"),
        ({"stopReason": "end_turn"}, None),
        ({"done_reason": "length"}, "cut-off-reply"),
        ({"done_reason": "stop"}, None),
    ],
)
def test_the_spellings_of_streams_bedrock_and_ollama(chats, about, check):
    assert chats.turn("What do I owe?", reply(HALF, **about)).verdicts() == ([f"problem {check}"] if check else [])


CALL = json.dumps({"name": "book_room", "arguments": {"room": 2}})


@pytest.mark.parametrize(
    ("request_", "message", "check"),
    [
        ("Book room 2", reply(f"<tool_call>{CALL}</tool_call>"), "call-as-text"),
        ("Book room 2", reply(CALL), "call-as-text"),
        ("Show me the JSON of such a call", reply(f"```json\n{CALL}\n```"), None),
        ("Book room 2", reply("<think>Room 2, then.</think>"), "empty-reply"),
        ("Book room 2", reply("<think>Room 2, then.</think>It is booked."), None),
        ("Book room 2", AIMessage("Error code: 429 - rate limit reached"), "error-as-reply"),
        ("What does it mean?", reply("ValueError: it means that the value is wrong."), None),
        ("Book room 2", AIMessage("Sorry, need more steps to process this request."), "step-limit"),
    ],
)
def test_a_reply_that_is_no_answer(chats, request_, message, check):
    assert chats.turn(request_, message).verdicts() == ([f"problem {check}"] if check else [])


def test_a_tool_that_ran_on_cut_short_arguments(chats):
    chats.turn("Mail it", *exchange("send_mail", body=HALF, about={"stop_reason": "max_tokens"}), reply())
    assert [(found.check, found.severity, found.step) for found in chats.findings()] == [("cut-off-call", "problem", 1)]


def test_a_cut_off_reply_is_a_note_once_the_user_has_got_the_rest(chats):
    chats.turn("What do I owe?", reply(HALF, finish_reason="length")).turn("Go on", reply("osit."))
    assert chats.verdicts() == ["note cut-off-reply"]
