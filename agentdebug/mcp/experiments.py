"""The tools that run the agent's code in the sandbox. Each waits a while for its result."""

import io
import shlex
import zipfile
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from django.http import HttpRequest
from msgspec import Meta, Struct, structs

from agentdebug.core.errors import BadInput
from agentdebug.mcp.server import (
    Offset,
    Reply,
    SourceName,
    StepName,
    ThreadName,
    brief,
    only,
    page_of,
    reply,
    settled,
    source_for,
    text_of,
    tool,
)
from agentdebug.web.shortcuts import link
from checkpoints.forks import api as forks
from checkpoints.forks import schemas
from checkpoints.forks.bisections import api as bisections
from checkpoints.forks.bisections.lifecycle import SAMPLES
from checkpoints.forks.bisections.schemas import BisectionRequest
from checkpoints.forks.states import WORKING
from checkpoints.history.queries.summaries import line

Edits = Annotated[
    dict[str, Any],
    Meta(description='New values by path, such as {"messages[3].tool_calls[0].args.cents": 4200}. No reducer runs.'),
]
_Fakes = Annotated[
    dict[str, Any],
    Meta(description='A result for each tool, such as {"issue_refund": "ok"} or {"pay": {"$raise": "TimeoutError"}}.'),
]
_Live = Annotated[bool, Meta(description="Ask the live model where a request has changed. Most sources allow none.")]
_Base = Annotated[str, Meta(description="A git ref for the code that the thread ran under. It is mostly found.")]
_LAST_STEPS, _LAST_MESSAGES, _CAUSES = 30, 3, 10
_INLINE_CHARACTERS = 60_000
STILL_WORKING = "It is still running. Call get_status to wait for it."
_ANSWER_WITH = {
    "tool": "For a tool, give the result that it should return.",
    "model": 'For a model, give its text, or {"content": "", "tool_calls": [{"name": "tool", "args": {}}]}.',
    "node": "For a node, give the object that it would return.",
    "interrupt": "For an interrupt, give what the person would answer.",
}
_ANSWERED = {
    "recording": "answered as recorded",
    "inferred": "answered as inferred from the recording",
    "fake": "answered by your fake",
    "operator": "answered by you",
    "live": "answered by the live model",
    "code": "ran its changed code inside the sandbox",
}


class Fork(Struct, kw_only=True):
    thread_id: ThreadName
    source: SourceName = ""
    at: Annotated[StepName, Meta(description="The step to start from. By default, it is the last.")] = None
    set: Edits = {}
    fakes: _Fakes = {}
    as_node: Annotated[str, Meta(description="Choose the next nodes again, as if this node had just run.")] = ""
    follow: Annotated[bool, Meta(description="Also give it the thread's later turns and answers.")] = False
    live: _Live = False
    base: _Base = ""


@tool(read_only=False)
def fork(request: HttpRequest, asked: Fork) -> Reply:
    """Runs a copy of a thread from one of its steps, under the agent's code as it is now, with your edits.

    Nothing real is touched. A call that the thread recorded gets the recorded answer. For any other call, the fork
    takes your fake, or stops and asks: then use answer_fork. A tool whose code you changed runs inside the sandbox,
    with no network and no real files. To test a fix of the code, start before the faulty step.
    """
    source, at = source_for(request, asked.source, asked.thread_id), text_of(asked.at)
    given = {**structs.asdict(asked), "source": source, "at": at, "live": {} if asked.live else None}
    return about_fork(request, forks.create_fork(request, body=schemas.ForkRequest(**given)).value["id"])


class AnswerFork(Struct, kw_only=True):
    fork_id: str
    answers: Annotated[dict[str, Any], Meta(description="An answer for the `key` of each of the fork's `asks`.")] = {}


@tool(read_only=False)
def answer_fork(request: HttpRequest, asked: AnswerFork) -> Reply:
    """Answers what a fork has stopped to ask, and lets it go on. The answers stay in the sandbox."""
    before = forks.answer_fork(request, fork_id=asked.fork_id, body=schemas.ForkAnswersRequest(answers=asked.answers))
    return about_fork(request, asked.fork_id, before["findings"])


def about_fork(request: HttpRequest, fork_id: str, known: Sequence[Any] = ()) -> Reply:
    """Waits for a fork, and describes it without the findings that are `known` already."""
    found = settled(lambda: forks.get_fork(request, fork_id=fork_id), WORKING)
    steps = [
        f"{' > '.join(step['path'])}: {step['error'] or step['how']}"
        + "".join(f", {call['name']} {_ANSWERED[call['answer']]}" for call in step["calls"])
        for step in found["steps"][-_LAST_STEPS:]
    ]
    findings = [finding for finding in found["findings"] if finding not in known]
    shown = {
        "ran": steps,
        "first_difference": found["divergence"],
        "findings": [only({**it, "diff": brief(it["diff"], 1500)}, "step", "text", "diff") for it in findings[:5]],
        "asks": list(map(_ask, found["asks"][:10])),
        "output": found["details"][-2000:] if found["state"] in ("failed", "refused") else "",
    }
    data = only(found, "message", "same_as_source", "base", "unused_fakes") | only(shown, *shown)
    if found["state"] in WORKING:
        advice = STILL_WORKING
    elif kinds := dict.fromkeys(ask["kind"] for ask in found["asks"]):
        advice = f"To go on, call answer_fork. {' '.join(_ANSWER_WITH[kind] for kind in kinds)}"
    else:
        advice = "To read the fork, call show_thread or get_state with its id as `thread_id`."
    return reply(request, link("fork", id=fork_id), data, advice, fork_id=fork_id, state=found["state"])


def _ask(ask: dict[str, Any]) -> dict[str, Any]:
    request = ask["request"]
    if ask["kind"] == "model" and type(request) is list:
        request = ["…"] * (len(request) > _LAST_MESSAGES) + [brief(line(it)) for it in request[-_LAST_MESSAGES:]]
    else:
        request = brief(request, 1500)
    was = {"in_the_thread_it_was": ask.get("hint") and brief(line(ask["hint"]))}
    return only(ask, "key", "kind", "node", "name", "why") | {"request": request} | only(was, *was)


class Replay(Struct, kw_only=True):
    source: SourceName = ""
    threads: Annotated[list[str], Meta(description="The threads to replay. By default, the newest `limit`.")] = []
    status: Literal["", "failed", "interrupted", "pending", "done"] = ""
    limit: int = 100
    live: _Live = False
    base: _Base = ""


@tool(read_only=False)
def replay(request: HttpRequest, asked: Replay) -> Reply:
    """Runs many real threads again under the agent's code as it is now, to see what a change of code alters.

    `same` means that nothing changed. `diverged` and `needs_answer` mean that the thread now goes another way, which a
    fix should cause only in the threads that it is for. `unverified` means that changed code could not run.
    """
    body = schemas.ReplayRequest(**{**structs.asdict(asked), "source": source_for(request, asked.source)})
    return about_replay(request, str(forks.create_replay(request, body=body).value["id"]), 0)


def about_replay(request: HttpRequest, replay_id: str, offset: int) -> Reply:
    found = settled(lambda: forks.get_replay(request, replay_id=replay_id), ["running"])
    changed = [
        only({**it, "diff": brief(it["diff"])}, "thread_id", "verdict", "detail", "checkpoint_id", "diff")
        for it in found["results"]
        if it["verdict"] != "same"
    ]
    listed, following = page_of(changed, offset)
    data = only(found, "message", "threads") | {
        "verdicts": {name: count for name, count in found["verdicts"].items() if count},
        "causes": found["causes"][:_CAUSES],
        "bases": [it["base"] for it in found["bases"][:_CAUSES]],
        "not_the_same": listed,
    }
    advice = "To see how a thread goes now, fork it at its `checkpoint_id`, with `follow`." if listed else ""
    advice = STILL_WORKING if found["state"] == "running" else advice
    about = {"replay_id": found["id"], "state": found["state"], "next_offset": following}
    return reply(request, link("replay", found["id"]), data, advice, **about)


class Bisect(Struct, kw_only=True):
    thread_id: str
    check: Annotated[
        str,
        Meta(
            description="A function of the final state, in a file that you put into the agent's project, such as"
            " ./checks.py:is_right. It objects by returning a text or False, or by raising."
        ),
    ]
    source: SourceName = ""
    commits: Annotated[str, Meta(description="OLD..NEW: find the commit that changed the outcome.")] = ""
    like: Annotated[str, Meta(description="A good thread: find the fewest of its values that cure this one.")] = ""
    steps: Annotated[bool, Meta(description="Find the last step from which the live model still ends well.")] = False
    at: Annotated[StepName, Meta(description="Start no fork before this step.")] = None
    fakes: _Fakes = {}
    live: Annotated[bool, Meta(description="Send every model request to the live model.")] = False
    any_wording: Annotated[bool, Meta(description="Give forks the later turns, whatever the agent says.")] = False
    samples: int = SAMPLES
    max_calls: Annotated[int | None, Meta(description="The live calls of all forks together.")] = None
    base: _Base = ""


@tool(read_only=False)
def bisect(request: HttpRequest, asked: Bisect) -> Reply:
    """Runs forks until it has the cause of a thread's outcome. Give exactly one of `commits`, `like` and `steps`.

    A fork that needs an answer is undecided. Without a live model, that is every fork in which a model's request
    changes, so test such a guess with fork and answer_fork instead.
    """
    given = {**structs.asdict(asked), "source": source_for(request, asked.source), "at": text_of(asked.at)}
    return about_bisection(
        request, str(bisections.create_bisection(request, body=BisectionRequest(**given)).value["id"]), 0
    )


def about_bisection(request: HttpRequest, bisection_id: str, offset: int) -> Reply:
    found = settled(lambda: bisections.get_bisection(request, bisection_id=bisection_id), ["running"])
    trials, following = page_of(found["trials"], offset)
    data = only(found, "message", "objection", "counts") | {"culprit": found["culprit"], "trials": trials}
    advice = (
        "`cure` is a fork that passes your check, and no more than that. Read it with show_thread before you give it"
        " to export_test or propose_repair. Another thread's values may not be right for this customer."
    ) * bool(found["cure"])
    advice = STILL_WORKING if found["state"] == "running" else advice
    about = {"bisection_id": found["id"], "state": found["state"], "cure": found["cure"], "next_offset": following}
    return reply(request, link("bisection", found["id"]), data, advice, **about)


class ExportTest(Struct, kw_only=True):
    fork_id: str
    expect: Annotated[
        dict[str, Any] | None, Meta(description="The values to expect, by path. By default, those that the fork wrote.")
    ] = None
    inline: Annotated[bool, Meta(description="Return the files' text. Use it if you cannot run the command.")] = False
    offset: Offset = 0


@tool(read_only=False)
def export_test(request: HttpRequest, asked: ExportTest) -> Reply:
    """Turns a fork that has stopped into a regression test: a JSON file and a pytest, for the agent's project.

    The files are large, so by default it returns a command that downloads them.
    """
    body = schemas.ForkExportRequest(values=asked.expect)
    packed = zipfile.ZipFile(io.BytesIO(forks.export_fork(request, fork_id=asked.fork_id, body=body).content))
    files = {name: packed.read(name).decode() for name in packed.namelist()}
    page, case = link("export-fork", id=asked.fork_id), next(name for name in files if name.endswith(".json"))
    run = f"Then run pytest, or `agentdebug test {case}`."
    if not asked.inline:
        url = request.build_absolute_uri(f"/api/v1/forks/{asked.fork_id}/export")
        posted = shlex.quote(body.model_dump_json(exclude_none=True))
        command = (
            f'curl -sf -H "Authorization: Bearer $AGENTDEBUG_TOKEN" --json {posted} -o {asked.fork_id}.zip {url}'
            f" && python3 -m zipfile -e {asked.fork_id}.zip ."
        )
        data = {"command": command, "characters": {name: len(text) for name, text in files.items()}}
        return reply(request, page, data, f"Run the command in the project, with this server's token. {run}")
    end = asked.offset + _INLINE_CHARACTERS
    if asked.offset > len(files[case]):
        raise BadInput(f"The file has only {len(files[case]):,} characters.")
    pieces = {name: text[asked.offset : end] if name == case else text for name, text in files.items()}
    advice = f"Save the files in the project. Join the pieces of the JSON file if there is a `next_offset`. {run}"
    return reply(request, page, {"files": pieces}, advice, next_offset=end if end < len(files[case]) else None)
