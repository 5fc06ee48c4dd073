"""Moves a bisection on: judges the forks that have stopped, and starts the next ones.

Each fork is a run of its own. The bisection's run hands itself back while they work, so it holds no worker's place.
"""

from collections import Counter
from functools import partial

from agentdebug import config
from agentdebug.access import places
from agentdebug.access.places import Place
from agentdebug.core.errors import Conflict, Problem
from agentdebug.masking import mask, mask_text
from agentdebug.runs.leases import Claim, HandBack
from checkpoints.doctor.case import Case
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.bisections import checks, plans, searches, verdicts
from checkpoints.forks.bisections.searches import Conclusion, Pending, Probe, Verdicts
from checkpoints.forks.models import Bisection, Fork, Method, Trial
from checkpoints.forks.states import WORKING, ReplayState
from checkpoints.history.diffs import Change
from checkpoints.history.reader import Reader
from checkpoints.history.steps import Step
from checkpoints.history.storage.rows import Ref
from checkpoints.threads.documents import label_of
from checkpoints.threads.registry import store_named

MAX_TRIALS = 100
_PAUSE_SECONDS = 0.2


def perform(bisection_id: str, claim: Claim) -> None:
    bisection = Bisection.find(bisection_id)
    with places.hiding(Place(bisection.source, bisection.like or None), at_once=True):
        conclusion = _look_at_the_thread(bisection, claim) or _go_on(bisection, claim)
        cure = next((trial for trial in bisection.trials() if probe_of(trial) == conclusion.cure), None)
        parts = (_proviso(bisection), conclusion.text) if conclusion.culprit else (conclusion.text, _lead(bisection))
        text = " ".join(filter(None, parts))
        found = {"culprit": mask(conclusion.culprit), "cure_id": (cure and cure.fork_id) or ""}
        with claim.finishing():
            bisection.move([ReplayState.RUNNING], ReplayState.FINISHED, message=text, **found)


def probe_of(trial: Trial) -> Probe:
    return Probe(**{**trial.probe, "values": tuple(trial.probe["values"])})


def _proviso(bisection: Bisection) -> str:
    return "The forks got the user's later turns whatever the agent had said." * bool(bisection.plan["any_wording"])


def _lead(bisection: Bisection) -> str:
    """Says how to go on: with the undecided fork that came nearest to a cure, or with what left most undecided."""
    edited = sorted(
        (trial for trial in bisection.trials() if trial.probe["values"]), key=lambda t: len(t.probe["values"])
    )
    for fork in (trial.fork for trial in edited):
        if fork and verdicts.gets_past_the_error(fork, bisection.plan["recorded"]):
            names = ", ".join(f"`{edit['label']}`" for edit in fork.edits[:5]) + " and more" * (len(fork.edits) > 5)
            return f"With {names} at step {fork.step}, {fork.pk} gets past the error. Answer it to see how it ends."
    if reasons := Counter(trial.reason for trial in bisection.trials() if trial.verdict == "undecided"):
        return f"The commonest reason for an undecided fork: {reasons.most_common(1)[0][0]}"
    start = bisection.plan["starts"][0]
    if bisection.method == Method.COMMITS and not start["is_first"]:
        return f"The forks start at step {start['step']}, so a change to what ran before that would not show."
    return ""


def _check(bisection: Bisection, claim: Claim, reader: Reader, step: Step, fork: Fork | None) -> str | None:
    check, plan = (bisection.check_name, bisection.check_text), bisection.plan
    commits = [] if "old" not in plan else [fork.commit] if fork else [plan["commits"][-1]["id"], plan["old"]]
    source = config.source(bisection.source)
    return checks.objection(reader, step, source, fork.graph if fork else "", check, claim, commits)


def _look_at_the_thread(bisection: Bisection, claim: Claim) -> Conclusion | None:
    """Runs the check on the thread itself, before any fork is paid for."""
    if "recorded" not in bisection.plan:
        with store_named(bisection.source).read() as reader:
            recorded = verdicts.as_recorded(Case(reader, bisection.thread_id, mask), partial(_check, bisection, claim))
        with claim.transaction():
            bisection.plan["recorded"] = recorded
            bisection.save(update_fields=["plan"])
    if bisection.method != Method.COMMITS and bisection.plan["recorded"]["objection"] is None:
        return Conclusion("The check has nothing against this thread's final state, so there is nothing to cure.")
    return None


def _go_on(bisection: Bisection, claim: Claim) -> Conclusion:
    """Returns the conclusion, or raises `HandBack` while there are forks to wait for."""
    trials = bisection.trials()
    _judge(bisection, trials, claim)
    if not all(trial.verdict for trial in trials):
        raise HandBack(_PAUSE_SECONDS)
    bisection.refresh_from_db()
    try:
        return _search(bisection, Verdicts({probe_of(trial): trial.verdict for trial in trials}))  # type: ignore[misc]
    except Pending as pending:
        if len(trials) + len(pending.probes) > MAX_TRIALS:
            return Conclusion(
                f"It was stopped after {len(trials)} forks, as the next would pass the limit of {MAX_TRIALS}."
            )
        if bisection.max_calls and bisection.live_calls >= bisection.max_calls:
            return Conclusion(f"Its budget of live calls ({bisection.max_calls}) was spent before a cause was found.")
        for probe in pending.probes:
            _start(bisection, probe, claim)
        raise HandBack(_PAUSE_SECONDS) from None


def _search(bisection: Bisection, known: Verdicts) -> Conclusion:
    plan, samples = bisection.plan, bisection.samples if bisection.live_calls else 1
    if bisection.method == Method.COMMITS:
        return searches.among_commits(known, plan["old"], plan["commits"], samples)
    if bisection.method == Method.LIKE:
        return searches.among_values(known, plan["starts"], samples)
    return searches.among_steps(known, plan["starts"], bisection.samples)


def _judge(bisection: Bisection, trials: list[Trial], claim: Claim) -> None:
    references = [trial for trial in trials if probe_of(trial).is_reference]
    bad_errors = {verdicts.error_of(trial.fork) for trial in references if trial.fork}
    for trial in sorted(trials, key=lambda trial: trial not in references):
        fork = trial.fork
        if trial.verdict or (fork and fork.state in WORKING):
            continue
        error = verdicts.error_of(fork) if fork else ""
        if error and trial not in references and not all(reference.verdict for reference in references):
            continue  # it is not known yet how the thread goes wrong
        # If NEW ends well, it is the error under OLD that the search is about.
        if probe_of(trial).commit == bisection.plan.get("old") and references[0].verdict == "good":
            references.append(trial)
            bad_errors.add(error)
        bad_errors |= {verdicts.error_of(it.fork) for it in trials if it.fork and it.verdict == "bad"}
        with places.hiding(Place(config.SANDBOX_SOURCE, fork.pk if fork else None)):
            check, start = partial(_check, bisection, claim), bisection.plan["starts"][probe_of(trial).start]
            trial.verdict, reason = verdicts.judged(fork, bisection.plan["recorded"], bad_errors, check)
            if fork and fork.as_node and trial.verdict != "undecided" and verdicts.is_astray(fork, start["routes"]):
                trial.verdict, reason = "undecided", f"The edges of `{fork.as_node}` lead elsewhere than it went."
            trial.reason = mask_text(reason)
        with claim.transaction():
            trial.save(update_fields=["verdict", "reason"])


def _start(bisection: Bisection, probe: Probe, claim: Claim) -> None:
    start = bisection.plan["starts"][probe.start]
    asked = forks.Experiment(
        at=start["at"],
        changes=_taken(bisection, probe) if probe.values else (),
        as_node=start.get("as_node", ""),
        fakes=bisection.fakes,
        follow=True,
        any_wording=bisection.plan["any_wording"],
        # If some forks got the recorded reply and others a new one, any change would seem to cure a one-off mistake.
        live={"fresh": True} if bisection.max_calls else None,
        base=bisection.base,
        commit=probe.commit,
    )
    draft = forks.prepared(bisection.source, bisection.thread_id, asked, by=bisection.created_by)
    with claim.transaction():
        # A command performs the runs itself, and its workers need its own options.
        fork, _ = forks.start(draft, wake_worker=not bisection.by_command)
        Trial.objects.create(bisection=bisection, fork=fork, probe=probe._asdict())


def _taken(bisection: Bisection, probe: Probe) -> list[Change]:
    start = bisection.plan["starts"][probe.start]
    with store_named(bisection.source).read() as reader:
        refs = Ref(bisection.thread_id, "", start["at"]), Ref(bisection.like, "", start["like_at"])
        changes = plans.changes_at(reader, *refs)
    if [label_of(change.path) for change in changes] != start["paths"]:
        raise Conflict("The threads or the masking rules have changed since the bisection began. Start it again.")
    return [changes[index] for index in probe.values]


def give_up(bisection_id: str, problem: Problem) -> None:
    for bisection in Bisection.objects.filter(pk=int(bisection_id)):
        forks.cancel_trials(bisection)
        bisection.move([ReplayState.RUNNING], ReplayState.REFUSED, message=str(problem))
