"""A copy of the CrewAI shop in a folder, with the server that plays its model, its bank and its mail."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.sources.servers import QUIET
from tests.support.dashboard import Installation
from tests.support.loopback import answering
from tests.support.servers import installed
from tests.support.stores import FIXTURES

KEY = "the-models-own-key-4711"
SILENT = {"CREWAI_DISABLE_TELEMETRY": "true", "CREWAI_TRACING_ENABLED": "false", "CREWAI_DISABLE_VERSION_CHECK": "true"}
_CENTS = {"large": 420_000}


def _call(name, order, cents):
    arguments = json.dumps({"order": order, "cents": cents}, separators=(",", ":"))
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def scripted(request):
    """Decides on 4200 cents, calls each tool that it is offered once, and then repeats their results."""
    asked = " ".join(message["content"] for message in request["messages"] if message["role"] == "user")
    if results := [message["content"] for message in request["messages"] if message["role"] == "tool"]:
        return {"content": f"Done: {', '.join(results)}"}
    if "Action Input" in request["messages"][0]["content"]:
        if result := re.search(
            r"Observation: (r-\d+)", request["messages"][-1]["content"] + request["messages"][-2]["content"]
        ):
            return {"content": f"Final Answer: Done: {result[1]}"}
        cents, order = re.search(r"(\d+) cents of order ([\w-]+)", asked).groups()
        return {"content": f'Action: refund\nAction Input: {{"order": "{order}", "cents": {cents}}}'}
    if request.get("tools"):
        cents, order = re.search(r"(\d+) cents of order ([\w-]+)", asked).groups()
        return {"tool_calls": [_call(tool["function"]["name"], order, int(cents)) for tool in request["tools"]]}
    order = re.search(r"on order ([\w-]+)", asked)
    return {"content": f"Refund 4200 cents of order {order[1]}." if order else asked.upper()}


def completion(message):
    choice = {"index": 0, "message": {"role": "assistant", "content": None, **message}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
    return {"id": "c-1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


class Shop:
    """`down` holds what fails for now: `mail`, `summary` for the reply to a tool's result, or the `process` by then.

    With `bank`, the process dies as soon as its refund has arrived.
    """

    def __init__(self, folder, server, **settings):
        self.folder, self.server, self.down = folder, server, set()
        self.project, self.data = folder / "project", folder / "data"
        self.python = installed("crewai", "python")
        self.checkpoints = self.data / ("checkpoints.db" if "SHOP_TABLE" in settings else "checkpoints")
        self.installation = Installation(folder, **QUIET, **SILENT, XDG_DATA_HOME=str(folder / "xdg"))
        self.installation.env["HOME"] = str(folder)
        server.answer, self.meanwhile = self._answer, lambda request: None
        self.data.mkdir()
        shutil.copytree(FIXTURES / "crewai/project", self.project)
        shutil.copytree(Path(__file__).parents[2] / "agentdebug/sdk", self.project / "agentdebug/sdk")
        self.settings = {"SHOP_URL": server.url, "SHOP_DATA": str(self.data), "MODEL_API_KEY": KEY, **settings}
        (self.project / ".env").write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        (self.project / ".gitignore").write_text(".env\n__pycache__\n")
        for command in (["init"], ["add", "-A"], ["commit", "-m", "As it ran"]):
            identity = ["-c", "user.name=shop", "-c", "user.email=shop@example.com"]
            subprocess.run(["git", *identity, *command], cwd=self.project, check=True, capture_output=True)

    def _answer(self, request):
        body, json_type = json.loads(request.body), {"Content-Type": "application/json"}
        self.meanwhile(request)
        if request.path == "/v1/chat/completions":
            is_summary = any(message["role"] == "assistant" for message in body["messages"])
            if is_summary and "process" in self.down:
                self._process.kill()
            if request.headers["Authorization"] != f"Bearer {KEY}" or (is_summary and "summary" in self.down):
                return 400, {"error": {"message": f"No service for {KEY}"}}, json_type
            return 200, completion(scripted(body)), json_type
        if request.path == "/refund" and "bank" in self.down:
            self._process.kill()
        if request.path.strip("/") in self.down:
            return 503, {}
        cents = _CENTS.get(body.get("order"), 4200)
        return 200, {"cents": cents, "receipt": f"r-{len(self.sent('refund'))}", "id": "m-1"}

    def sent(self, path):
        """The bodies of the requests that have reached the outside world at this path."""
        return [json.loads(request.body) for request in self.server.requests if request.path.endswith(f"/{path}")]

    def record(self, *runs, down=(), typed=""):
        """Runs the shop for real. Returns the id of each crew by its order."""
        self.down = set(down)
        command, env = [self.python, "record.py", *runs], {**self.installation.env, **self.settings}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen(command, cwd=self.project, env=env, text=True, **pipes)
        try:
            output, errors = self._process.communicate(typed, timeout=180)
        finally:
            self._process.kill()
        self.down = set()
        assert self._process.returncode == (-9 if {"process", "bank"} & {*down} else 0), errors
        return dict(re.findall(r"^CREW (\S+) (\S+)", output, re.MULTILINE))

    @property
    def options(self):
        return [self.checkpoints, "--project", self.project, "--python", self.python]

    @contextmanager
    def changed(self, old, new):
        file = self.project / "shop.py"
        code, times = file.read_text(), file.stat()
        assert old in code
        file.write_text(code.replace(old, new))
        try:
            yield
        finally:
            file.write_text(code)
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))

    def stored(self):
        """Every byte that production keeps."""
        files = (file for file in self.data.rglob("*") if file.is_file() and not file.name.endswith(("-shm", "-wal")))
        return {file: file.read_bytes() for file in files}


@contextmanager
def shop_in(folder, **settings):
    with answering(None) as server:
        yield Shop(folder, server, **settings)
