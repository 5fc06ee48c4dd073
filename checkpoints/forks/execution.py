"""Runs a fork in the contained runner, and keeps what it writes."""

from collections import Counter
from functools import partial
from operator import itemgetter
from typing import Any

import msgspec

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.errors import Problem
from agentdebug.launcher.client import RunnerRefused, RunnerStopped, run_job
from agentdebug.launcher.projects import Project, digest_of, load_project, revision_of
from agentdebug.masking import mask, mask_text
from agentdebug.runner.protocol.messages import ForkMessage, LiveReply
from agentdebug.runner.protocol.results import Finding, ForkResult
from agentdebug.runs.leases import Claim
from checkpoints.forks.findings import kept
from checkpoints.forks.inputs import checkouts, fork_store, jobs, live
from checkpoints.forks.inputs.bases import Bases
from checkpoints.forks.models import Batch, Fork, StepDetail
from checkpoints.forks.sandbox import compared, copied_job, start_rows, written_rows
from checkpoints.forks.states import WORKING, ForkState
from checkpoints.history.storage.rows import StoredRows
from checkpoints.sources.layouts import LOG_LAYOUTS

_MAX_FINDINGS = 20


def perform(fork_id: str, claim: Claim) -> None:
    fork = Fork.find(fork_id)
    source = config.source(fork.source)
    project = load_project(source)
    if not fork.commit:
        return _run(fork, source, project, fork.base, claim)
    # The base is found from today's checkout, whose files' times tell what the thread ran under.
    copied = copied_job(fork)
    base = Bases(source, project, fork.base).as_given(copied["began"], copied["commit"])
    with checkouts.project_at(source, project, fork.commit) as old:
        return _run(fork, source, old, base, claim)


def _run(fork: Fork, source: SourceConfig, project: Project, given_base: str, claim: Claim) -> None:
    revision = revision_of(project)
    with claim.transaction():
        fork.move(WORKING, ForkState.RUNNING, revision=revision)
    job = jobs.runnable(
        copied_job(fork), start_rows(fork), source, fork.pk, rows=written_rows(fork), graph=fork.graph, **_choices(fork)
    )
    if fork.commit:
        job["graphs"] = project.graphs_for(source.graph, fork.graph, hint=job["graph_hint"])
    bases = Bases(source, project, given_base)
    base = bases.of(job["began"], job["commit"])
    try:
        with bases.opened(base) as job["base"]:
            result = run_job(job, source, project, claim, partial(_keep, fork, source, claim))
    except RunnerRefused as refusal:
        state = ForkState.FAILED if isinstance(refusal, RunnerStopped) else ForkState.REFUSED
        with claim.finishing():
            fork.move(WORKING, state, message=str(refusal), details=refusal.details, same_as_source=False)
        return
    # The same question may come again, and must then be asked again.
    spent = {ask["key"]: ask["asked"] for ask in fork.asks if ask["kind"] == "interrupt" and ask["key"] in fork.answers}
    noticed = _noticed(fork, [found for found in result["findings"] if found["kind"] != "departed"])
    digests = {name: digest_of(str(project.root / name)) for name in result["files"] if name not in base.changed}
    # A fork that has stopped to ask runs in several parts.
    code = {python: {**fork.base_used.get("code", {}).get(python, {}), **new} for python, new in result["code"].items()}
    digests = {**fork.base_used.get("files", {}), **digests}
    outcome = {
        "findings": noticed,
        "base_used": {"words": base.words, "commit": base.commit, "files": digests, "code": code},
        "message": result["error"],
        "details": f"{result['traceback']}\n{result['output']}".strip(),
        "asks": result["asks"],
        "answers": {key: value for key, value in fork.answers.items() if key not in spent},
        "interrupt_answers": [*fork.interrupt_answers, *([asked, fork.answers[key]] for key, asked in spent.items())],
        "graph": result["graph"],
        "nodes": result["nodes"],
        "containment": result["containment"],
        **_against_source(fork, result),
    }
    with claim.finishing():
        fork.move(WORKING, result["outcome"], **outcome)


def _choices(fork: Fork) -> jobs.Choices:
    choices: jobs.Choices = {
        "ns": fork.ns,
        "edits": fork.edits,
        "as_node": fork.as_node,
        "follow": fork.follow,
        "until": fork.until,
        "answers": fork.answers,
        "fakes": fork.fakes,
        "replies": fork.replies,
        "fakes_used": Counter(call["rule"] for step in fork.steps for call in step["calls"] if "rule" in call),
        "live": live.mode_of(fork),
        "live_keys": fork.live_keys,
        "memory": fork_store.given(fork),
        "memory_written": fork_store.written(fork),
    }
    if fork.layout in LOG_LAYOUTS:  # such a fork goes on by running from its start again
        choices["interrupt_answers"] = fork.interrupt_answers
    if fork.context is not None:  # otherwise the source's config gives it
        choices["context"] = fork.context
    return choices


def _keep(fork: Fork, source: SourceConfig, claim: Claim, message: ForkMessage) -> LiveReply | None:
    if message["type"] == "live":
        return live.relay(fork, source, message)
    with claim.transaction():
        if message["type"] == "rows":
            Batch.objects.create(fork=fork, rows=msgspec.convert(message["rows"], StoredRows).pack())
        elif message["type"] == "memory":
            fork_store.keep(fork, message)
        elif message["type"] == "reply":  # should its node run again, the call is not paid for twice
            fork.answers[message["key"]] = message["reply"]
            fork.live_keys.append(message["key"])
            fork.save(update_fields=["answers", "live_keys"])
        else:
            if message["detail"]:
                StepDetail.objects.create(fork=fork, number=len(fork.steps), content=message["detail"])
            fork.steps.append({**mask(message["step"]), "has_detail": bool(message["detail"])})
            fork.save(update_fields=["steps"])
    return None


def _noticed(fork: Fork, found: list[Finding]) -> list[Finding]:
    """Adds new findings to those of the fork's earlier runs. A repeated one is kept once, unless it has a diff."""
    every = [*fork.findings, *map(kept, found)]
    distinct: dict[Any, Finding] = {}
    for finding in every:
        distinct.setdefault((finding["text"], "content" in finding and finding["step"]), finding)
    return list(distinct.values())[:_MAX_FINDINGS]


def _against_source(fork: Fork, result: ForkResult) -> dict[str, Any]:
    """Compares a fork with its source. One that follows or was cut short is the same only at the source's end."""
    outcome = ForkState(result["outcome"])
    kinds = {found["kind"] for found in (*fork.findings, *result["findings"])}
    try:
        with compared(fork) as comparison:
            if not comparison.source:  # pruned since
                return {"same_as_source": None}
            whole = fork.follow or outcome in (ForkState.NEEDS_ANSWER, ForkState.FAILED)
            tried = outcome == ForkState.FAILED or (outcome == ForkState.INTERRUPTED and bool(result["asks"]))
            alike = comparison.ends_alike(max(comparison.source if whole else comparison.fork), tried=tried)
            edited_inside = fork.ns and (fork.edits or fork.as_node)
            differences = [
                comparison.divergence(),
                comparison.edit_inside(fork.ns, fork.checkpoint_id) if edited_inside else None,
            ]
    except Problem:  # the source is down or gone
        return {"same_as_source": None}
    # The runner sees what the states do not show, and may have seen it before the fork stopped to ask.
    departures: list[dict[str, Any]] = [
        {"step": found["step"], "node": found["name"], "text": found["text"]}
        for found in result["findings"]
        if found["kind"] == "departed"
    ]
    first = min(filter(None, [*differences, fork.divergence, *departures]), key=itemgetter("step"), default=None)
    # Changed code that did not run may have given anything.
    unsure = "unverified" in kinds or outcome == ForkState.NEEDS_ANSWER
    verdict = False if first or not alike or "diverged" in kinds else None if unsure else True
    return {"same_as_source": verdict, "divergence": first and {**first, "text": mask_text(first["text"])}}


def give_up(fork_id: str, problem: Problem) -> None:
    for fork in Fork.objects.filter(pk=fork_id):
        fork.move(WORKING, ForkState.REFUSED, message=str(problem))
