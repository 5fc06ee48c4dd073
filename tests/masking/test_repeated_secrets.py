"""A value that is masked under its key is masked wherever the thread repeats it."""

import base64
import io
import json
import zipfile
from contextlib import suppress
from unittest.mock import patch

import pytest

from agentdebug.access.accounts import shell_user
from checkpoints.forks.exports import archives
from checkpoints.forks.models import Fork
from checkpoints.threads import secrets
from tests.support.site import text_of

KEY, PASSWORD = "9f8e7d6c5b4a39281706f5e4d3c2b1a0", 'Tr0ub4"dor horse'
CLUES = ("9f8e7d6c", "tr0ub4")
AGENT = """
    class Account(State):
        api_key: str
        password: str

    def log_in(state):
        said = f"Logging in with {state['password']}"
        quoted = requests.utils.quote(state["password"])
        return {"messages": [AIMessage(said)], "result": [json.dumps(said), quoted], "password": ""}

    def call(state):
        print("Calling with", state["api_key"])
        raise RuntimeError(f"401 Unauthorized: {state['api_key']} is not valid")

    graph = StateGraph(Account).add_sequence([log_in, call]).add_edge(START, "log_in")
"""


def everything_shown(workshop, site):
    site.serve(workshop.source.url, project=str(workshop.folder))
    fork = workshop.fork(at=None)
    shown = {tab: site.thread("t", tab=tab) for tab in ("changes", "conversation", "state", "tasks", "raw")}
    shown |= {path: json.dumps(site.api(path, id="t")) for path in ("thread", "state", "threads")}
    shown |= {path: text_of(site.client.get(path, follow=True)) for path in ("/", f"/forks/{fork['id']}")}
    shown |= {path: site.get(f"/api/v1/{path}").content.decode() for path in ("inbox", f"forks/{fork['id']}")}
    shown["a search"] = str([site.api("search", id="t", q=clue)["hits"] for clue in CLUES])
    shown["the index"] = str([clue for clue in CLUES if site.api("threads", q=clue)["threads"]])
    return {name for name, text in shown.items() if any(clue in text.lower() for clue in CLUES)}, shown


@pytest.mark.parametrize("durability", ["sync", pytest.param("exit", marks=pytest.mark.full)])
def test_no_page_or_reply_repeats_a_secret(workshop, site, durability):
    agent = AGENT if durability == "sync" else AGENT.replace(', "password": ""', "")
    workshop.write(agent).record({"api_key": KEY, "password": PASSWORD}, fails=RuntimeError, durability=durability)
    leaks, shown = everything_shown(workshop, site)
    assert leaks == set()
    assert "Logging in with [masked]" in shown["conversation"]
    assert "401 Unauthorized: [masked] is not valid" in shown["tasks"]
    assert site.api("state", id="t", path="api_key", reveal=True)["value"] == KEY


@pytest.mark.full
def test_without_the_threads_secrets_they_do(workshop, site):
    workshop.write(AGENT).record({"api_key": KEY, "password": PASSWORD}, fails=RuntimeError)
    with patch.object(secrets, "of_thread", return_value=frozenset()):
        assert everything_shown(workshop, site)[0] >= {"conversation", "state", "tasks", "a search", "the index"}


def test_a_secret_of_a_later_turn_or_a_subgraph_is_masked_in_earlier_steps(workshop, site):
    workshop.write("""
        class Inner(State):
            token: str

        def keep(state):
            return {"token": state["messages"][0].content.split()[-1]} if state["text"] == "go on" else {}

        inner = StateGraph(Inner).add_node(keep).add_edge(START, "keep").compile()
        graph = StateGraph(State).add_node("inner", inner).add_edge(START, "inner")
    """).record(f"Please use {KEY}")
    site.serve(workshop.source.url)
    assert KEY in site.thread("t", tab="conversation")
    workshop.record("go on")
    assert "Please use [masked]" in site.thread("t", tab="conversation", at=0)


def test_an_exported_test_holds_no_repeat(workshop, site):
    workshop.write(AGENT.replace("raise RuntimeError", "print")).record({"api_key": KEY, "password": PASSWORD})
    fork = Fork.find(workshop.fork(at=1)["id"])
    archive = zipfile.ZipFile(io.BytesIO(archives.archive(fork, **archives.suggested(fork), by=shell_user())))
    case = archive.read(archive.namelist()[0])
    assert b"Tr0ub4" not in b"".join(_bytes_in(json.loads(case)))
    assert b"Logging in with" in b"".join(_bytes_in(json.loads(case)))


def _bytes_in(value):
    """Every text of a case, and what it decodes to."""
    if isinstance(value, str):
        yield value.encode()
        with suppress(ValueError):
            yield base64.b64decode(value)
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _bytes_in(part)


@pytest.mark.parametrize("word", ["content", "message", "$message", "human"])
def test_a_secret_that_is_an_ordinary_word_breaks_no_page(workshop, site, word):
    said = f'My code has $token = {word}; and {{"password": "correcthorsebattery"}}, so correcthorsebattery it is.'
    workshop.write(f"def keep(state): return {{'result': {{'authorization': {word!r}}}}}\ngraph = chain(keep)")
    site.serve(workshop.record(said).source.url)
    assert "so [masked] it is" in site.thread("t", tab="conversation")
    assert [thread["thread_id"] for thread in site.api("threads", q="code")["threads"]] == ["t"]


def test_a_fork_shows_the_error_of_its_own_context_without_its_secret(workshop):
    workshop.write("""
        def call(state, runtime):
            raise ValueError(f"401: {runtime.context['api_key']} is not valid")

        graph = chain(call)
    """).record(fails=ValueError, context={"api_key": "old"})
    assert workshop.fork(context={"api_key": KEY})["message"] == "ValueError: 401: [masked] is not valid"
