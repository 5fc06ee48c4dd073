"""Runs a fork that was exported as a test."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput
from agentdebug.launcher.client import RunnerStopped, run_job
from agentdebug.launcher.projects import load_project
from agentdebug.runner.protocol.results import Finding, ForkResult
from checkpoints.forks import findings
from checkpoints.forks.inputs import jobs
from checkpoints.forks.inputs.bases import Bases
from checkpoints.history.paths import MISSING, lookup, parse_path
from checkpoints.history.queries.summaries import line
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import StoredRows
from checkpoints.history.values import same, without_message_ids

FORMAT = 2
OUTCOMES = ("finished", "interrupted", "paused", "no_error")


def read_case(text: str, name: str) -> dict[str, Any]:
    try:
        case: dict[str, Any] = json.loads(text)
        if case["format"] > FORMAT:
            raise BadInput(f"{name} was exported by a newer agentdebug. Upgrade agentdebug to run it.")
        case["start"] = msgspec.convert(case["start"], StoredRows)
        msgspec.convert(case["sandbox"], config.RunConfig)
        if case["expect"]["outcome"] not in OUTCOMES:
            raise BadInput(f"{name}: the expected outcome must be one of: {', '.join(OUTCOMES)}.")
        kept = {key: case[key] for key in ("expect", "graph", "sandbox", "choices", "copied", "start")}
        return {**kept, "base": case["base"] if case["format"] > 1 else None}
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise BadInput(f"{name} is not an exported fork ({type(error).__name__}: {error}).") from None


def failures(case: dict[str, Any], source: SourceConfig, given_base: str = "") -> list[str]:
    """Replays an exported fork under today's code, and returns a line for each way in which it falls short."""
    trial, expect = jobs.Trial(), case["expect"]
    try:
        result = _run(case, source, given_base, trial)
    except RunnerStopped as stopped:
        return [str(stopped)]
    if result["outcome"] == "failed":
        return [*result["traceback"].splitlines(), f"The run failed: {result['error']}"]
    reader = trial.reader(case["copied"]["layout"], source, result["graph"])
    head = reader.head(trial.ID)
    found = list(_other_ending(result, head, expect))
    state: Any = reader.states.at(head.header.ref).channels
    for path, wanted in expect.get("values", {}).items():
        got = lookup(state, parse_path(path))
        if got is MISSING or not same(without_message_ids(got), without_message_ids(wanted)):
            found.append(f"{path} is {'missing' if got is MISSING else line(got)}, not {line(wanted)}.")
    asking = result["outcome"] == "needs_answer"  # otherwise each changed request had a written reply
    noticed = [finding for finding in result["findings"] if asking or finding["kind"] != "request"]
    return found + _remarks(noticed, expect.get("accepted", ()), explaining=bool(found))


def _other_ending(result: ForkResult, head: Step, expect: dict[str, Any]) -> Iterator[str]:
    outcome, wanted = result["outcome"], expect["outcome"]
    short = (head.header.step or 0) < expect.get("step", 0)
    # What stops a run after the step at which the fork was paused makes no difference.
    fits = not short if wanted == "paused" else wanted in ("no_error", outcome)
    asked = [question.value for question in head.open_questions]
    if not fits or (short and outcome == "needs_answer"):
        calls = (f" `{ask['node']}` has no answer for the {ask['kind']} {ask['name']}." for ask in result["asks"])
        yield f"The run ended as {outcome} at step {head.header.step}, not as {wanted}.{''.join(calls)}"
    elif sorted(head.next) != sorted(expect.get("next", head.next)):
        yield f"The next nodes are {line(head.next)}, not {line(expect['next'])}."
    elif not same(asked, expect.get("questions", asked)):
        yield f"It asks {line(asked)}, not {line(expect['questions'])}."


def _run(case: dict[str, Any], source: SourceConfig, given_base: str, trial: jobs.Trial) -> ForkResult:
    project, known, expect = load_project(source), case["base"], case["expect"]
    job = jobs.runnable(case["copied"], case["start"], source, trial.ID, graph=case["graph"], **case["choices"])
    job |= {
        "checking": True,
        "own_fakes": [],
        "last_step": expect.get("step") if expect["outcome"] == "paused" else None,
    }
    if not (known or given_base):  # format 1 does not say what code it was made under
        return run_job(job, source, project, None, trial.keep)
    job["fingerprints"] = known["code"] if known and not given_base else {}
    bases, unchanged = Bases(source, project, given_base), known and known["files"]
    with bases.opened(bases.of(job["began"], known and known["commit"], unchanged), unchanged) as job["base"]:
        return run_job(job, source, project, None, trial.keep)


def fails_a_test(finding: Finding) -> bool:
    """Tells whether a finding fails a test: changed code could not run, or a call or a question was left out."""
    return finding["kind"] in ("unverified", "diverged") and "name" in finding


def _remarks(noticed: list[Finding], accepted: list[str], *, explaining: bool) -> list[str]:
    """Returns the lines that report findings. The `accepted` findings are those that the fork had already."""
    lines = []
    for finding in map(findings.kept, noticed):
        if fails_a_test(finding) and finding["name"] not in accepted:
            unchecked = " So the test cannot check it." * (finding["kind"] == "unverified")
            lines.append(f"{finding['text']}{unchecked} If that is meant, export the fork again.")
        elif explaining and finding["kind"] in ("request", "changed"):
            lines += [finding["text"], *findings.diff_in(finding.get("content")).splitlines()]
    return list(dict.fromkeys(lines))
