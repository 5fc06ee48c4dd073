"""A model provider on loopback, which speaks OpenAI's protocol and gives the replies that a test has lined up."""

import json
import uuid
from contextlib import contextmanager

from tests.support.loopback import answering


def calls(name, **arguments):
    """A reply that calls a tool."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "content": None,
        "tool_calls": [{"id": f"call_{uuid.uuid4().hex[:8]}", "type": "function", "function": function}],
    }


class Provider:
    def __init__(self):
        self.replies, self.statuses, self.bodies, self.effects = [], [], [], 0

    def answer(self, request):
        if request.path.startswith("/effects"):
            self.effects += 1
            return 200, {"receipt": f"r-{self.effects}"}
        if request.path == "/tools":
            return 200, {"tools": [{"name": "stock"}]}
        self.bodies.append(body := json.loads(request.body))
        if self.statuses:
            return self.statuses.pop(0), {"error": {"message": "busy"}}, {"Retry-After": "0"}
        if request.path.endswith("/embeddings"):
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            return 200, {"data": [{"index": n, "embedding": [len(text), 1.0]} for n, text in enumerate(texts)]}
        reply = self.replies.pop(0) if self.replies else f"Reply {uuid.uuid4().hex[:6]}."
        reply = reply(body) if callable(reply) else reply
        message = {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}
        head = {"id": f"chatcmpl-{uuid.uuid4().hex[:8]}", "created": 0, "model": body.get("model") or "deployed"}
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        if body.get("stream"):
            chunk = {**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
            return 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode(), {"Content-Type": "text/event-stream"}
        usage = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}
        whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": usage}
        return 200, whole, {"Content-Type": "application/json"}


@contextmanager
def provider():
    made = Provider()
    with answering(made.answer) as server:
        made.url, made.requests = server.url, server.requests
        yield made
