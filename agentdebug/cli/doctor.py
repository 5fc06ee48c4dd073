"""The command that says what is wrong with threads. It prints each finding as it is made."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import click

from agentdebug.cli import fleet, options, output
from agentdebug.cli.threads import open_source, report_skipped
from agentdebug.core.errors import BadInput
from checkpoints.doctor.findings import Finding


@click.command(epilog=options.examples("doctor threads.sqlite", "doctor threads.sqlite support-7 --project ../agent"))
@options.source
@click.argument("thread", required=False)
@options.project
@options.ledger
@options.as_json
def doctor(source: str, thread: str | None, as_json: bool, **given: Any) -> None:
    """Say what is wrong with one thread, or with all of them.

    With --project, the threads are also checked against the agent's code. The command exits with 1 if it finds a
    problem, or if there is a thread or a part of one that it could not examine.
    """
    store = open_source(options.chosen_source(source, **given))
    from checkpoints.threads.examination import diagnose_all

    thread_ids, counts = fleet.chosen(store, thread), Counter[str]()
    findings = _counted(fleet.over(store, thread_ids, diagnose_all, "Examining threads"), counts)
    if as_json:
        output.document(finding.as_json() for finding in findings)
    else:
        for finding in findings:
            _print(finding)
        output.say(f"Threads: {len(thread_ids):,}. Problems: {counts['problem']:,}. Notes: {counts['note']:,}.")
    if counts["partly"]:
        click.echo(f"Threads that were not examined whole: {counts['partly']:,}.", err=True)
    skipped = thread is None and report_skipped(store)
    sys.exit(1 if counts["problem"] or counts["partly"] or skipped else 0)


def _counted(batches: Iterable[tuple[list[Finding], str | None]], counts: Counter[str]) -> Iterator[Finding]:
    """Yields the findings, and counts them by severity. Raises if the agent's code was refused for every thread."""
    held: list[Finding] = []
    refusal, ran = None, False
    for findings, refused in batches:
        counts.update(finding.severity for finding in findings)
        counts["partly"] += len({finding.at.thread_id for finding in findings if finding.is_a_gap})
        held += findings
        refusal, ran = refusal or refused, ran or not refused
        if ran:
            yield from held
            held = []
    if refusal and not ran:  # the fault lies with the project, not with a thread
        raise BadInput(refusal)


def _print(finding: Finding) -> None:
    output.say(f"{finding.at.thread_id}: {finding.severity}: {finding.message}")
    place = f"at step {finding.step}, {finding.at.id}" if finding.step is not None else f"at {finding.at.id}"
    for text in (place, *finding.evidence, finding.advice):
        output.say(f"    {text}")


COMMANDS = [doctor]
