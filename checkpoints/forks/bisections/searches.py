"""Decides which forks to try. Each search starts over with the verdicts so far, and stops where it lacks one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Verdict: TypeAlias = Literal["good", "bad", "undecided"]
Values: TypeAlias = tuple[int, ...]

_HUNT = 30  # trials at one step, to get round values that leave a fork undecided
_FEW = 8  # values, each of which is tried alone if all together are no cure
_BUDGET = 14  # forks, to find one value among 64


class Probe(NamedTuple):
    """One fork to try."""

    start: int = 0  # which of the plan's starts
    commit: str = ""
    values: Values = ()  # which of the start's values to take from the good thread
    sample: int = 0
    is_reference: bool = False  # it shows how the thread goes wrong, so an error in it is bad


class Conclusion(NamedTuple):
    text: str
    culprit: dict[str, Any] | None = None
    cure: Probe | None = None  # a fork that ended well, next to the culprit


class Pending(Exception):
    """Says which forks must be tried before a search can go on. They can run side by side."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.probes = probes


class Verdicts:
    def __init__(self, known: Mapping[Probe, Verdict]) -> None:
        self.known = known

    def of(self, *probes: Probe) -> list[Verdict]:
        if lacking := [probe for probe in dict.fromkeys(probes) if probe not in self.known]:
            raise Pending(lacking)
        return [self.known[probe] for probe in probes]


def _chance(verdicts: Verdicts, samples: int, sides: Mapping[str, Probe]) -> str:
    """Repeats the forks that a conclusion rests on. Returns "" if each kept its verdict, and otherwise the counts."""
    repeats = {name: [probe._replace(sample=n) for n in range(samples)] for name, probe in sides.items()}
    verdicts.of(*(probe for probes in repeats.values() for probe in probes))
    found = {name: verdicts.of(*probes) for name, probes in repeats.items()}
    if all(len(set(each)) == 1 for each in found.values()):
        return ""
    tallies = " and ".join(f"{each.count('good')} of {samples} {name}" for name, each in found.items())
    return f"Equal forks do not end alike with the live model, so nothing is proved. Those that ended well: {tallies}."


def among_commits(verdicts: Verdicts, old: str, commits: Sequence[Mapping[str, Any]], samples: int = 1) -> Conclusion:
    """Finds the first commit whose verdict is not that of `old`. Parents come before children, and the last is NEW."""
    ids = [commit["id"] for commit in commits]
    probes = {id_: Probe(commit=id_, is_reference=id_ == ids[-1]) for id_ in (old, *ids)}
    before, after = verdicts.of(probes[old], probes[ids[-1]])
    if before == after:
        same = " Both ran with today's installed libraries and untracked files." * (before != "undecided")
        return Conclusion(f"The thread is {before} under both {old[:12]} and {ids[-1][:12]}.{same}")
    ancestors: dict[str, int] = {}  # each as a set of bits
    for number, commit in enumerate(commits):
        ancestors[commit["id"]] = 1 << number
        for parent in commit["parents"]:
            ancestors[commit["id"]] |= ancestors.get(parent, 0)
    left, tip, skipped = ancestors[ids[-1]], ids[-1], set()
    while untried := [id_ for n, id_ in enumerate(ids) if left >> n & 1 and id_ != tip and id_ not in skipped]:
        middle = min(untried, key=lambda id_: abs(2 * (ancestors[id_] & left).bit_count() - left.bit_count()))
        (verdict,) = verdicts.of(probes[middle])
        # Where one end is undecided, the undecided commits are likely its neighbours, and are passed over with it.
        if verdict == "undecided" and verdict not in (before, after):
            skipped.add(middle)
        elif verdict == after or (after == "undecided" and verdict != before):
            left, tip = left & ancestors[middle], middle
        else:
            left &= ~ancestors[middle]
    culprit = commits[ids.index(tip)]
    parents = [probes[id_] for id_ in culprit["parents"] if probes.get(id_) in verdicts.known]
    around = [verdicts.known[probe] for probe in (probes[tip], *parents)]
    if left.bit_count() > 1:
        names = ", ".join(id_[:12] for n, id_ in enumerate(ids) if left >> n & 1)
        return Conclusion(f"The outcome changed in one of these commits, but their forks are undecided: {names}.")
    if "undecided" in around:
        return Conclusion(f"The forks are undecided on one side of {tip[:12]}, so no commit can be blamed.")
    sides = {f"under {probe.commit[:12]}": probe for probe in (probes[tip], *(parents or [probes[old]]))}
    if doubt := _chance(verdicts, samples, sides):
        return Conclusion(doubt)
    good = next((p for p in (probes[tip], *parents, probes[old]) if verdicts.known[p] == "good"), None)
    text = f"Commit {tip[:12]} made the outcome {around[0]}: {culprit['subject']}"
    return Conclusion(text, {"commit": tip, "subject": culprit["subject"], "verdict": around[0]}, good)


def among_values(verdicts: Verdicts, starts: Sequence[Mapping[str, Any]], samples: int = 1) -> Conclusion:
    """Finds the earliest start at which the good thread's values are a cure, and as few of them as will do."""
    every = [tuple(range(len(start["paths"]))) for start in starts]
    for first, start in enumerate(starts):
        verdict, _ = verdicts.of(Probe(first, is_reference=True), Probe(first, values=every[first]))
        if verdict == "good":
            return Conclusion(f"A fork from step {start['step']} ends well with no change, so no value can be blamed.")
        if verdict == "bad":
            break
    else:
        return Conclusion("Even a fork with no change is undecided, so no cure can be shown.")
    for number in (*_shortcut(verdicts, every, first), *range(first, len(starts))):
        start, search, unedited = starts[number], _Cure(verdicts, number), Probe(number, is_reference=True)
        if (cure := search.any_cure(every[number])) and verdicts.of(unedited) == ["bad"]:
            cured = Probe(number, values=(cure := search.fewest(cure)))
            paths = [start["paths"][index] for index in cure]
            names = ", ".join(f"`{path}`" for path in paths)
            if doubt := _chance(verdicts, samples, {f"with {names}": cured, "with no change": unedited}):
                return Conclusion(doubt)
            text = f"Taking {names} from the good thread at step {start['step']} makes the check pass."
            doubt = " Some forks without one of them are undecided, so fewer may do." * search.has_doubts(cure)
            return Conclusion(text + doubt, {"paths": paths, "step": start["step"]}, cured)
    if "undecided" in verdicts.known.values():
        return Conclusion("No fork that could be decided was cured by the good thread's values. Some are undecided.")
    return Conclusion("The good thread's values do not cure this one, at any step that was tried.")


def _shortcut(verdicts: Verdicts, every: Sequence[Values], first: int) -> list[int]:
    """Finds by halving the start from which all values together are a cure, if trying each would cost too much."""
    earlier = sum(1 + len(values) * (1 < len(values) <= _FEW) for values in every[first:-1])
    narrowing = (max(map(len, every)) - 1).bit_length() + 1
    if earlier + narrowing + 3 <= _BUDGET:  # the three are two forks with no change, and one with all values
        return []
    low, high, middle = first - 1, len(every), first
    while high - low > 1:
        (verdict,) = verdicts.of(Probe(middle, values=every[middle]))
        if verdict == "undecided":
            return []
        low, high = (low, middle) if verdict == "good" else (middle, high)
        middle = (low + high) // 2
    return [high] if high < len(every) else []


class _Cure:
    """Delta debugging on the values of one start."""

    def __init__(self, verdicts: Verdicts, start: int) -> None:
        self._verdicts, self._start = verdicts, start

    def _try(self, *choices: Values) -> list[Verdict]:
        return self._verdicts.of(*(Probe(self._start, values=tuple(sorted(values))) for values in choices))

    def any_cure(self, every: Values) -> Values:
        """Returns some values that cure, or none. One value that leaves a fork undecided must not hide the cure."""
        (verdict,) = self._try(every)
        if verdict == "good":
            return every
        pieces: list[Values] = [(value,) for value in every] if verdict == "bad" and 1 < len(every) <= _FEW else []
        pieces += _halves(every) if verdict == "undecided" else []
        harmless: Values = ()
        tried = 0
        while pieces and (tried := tried + len(pieces)) <= _HUNT:
            results = list(zip(pieces, self._try(*pieces), strict=True))
            if cure := next((piece for piece, result in results if result == "good"), None):
                return cure
            harmless += tuple(value for piece, result in results if result == "bad" for value in piece)
            pieces = [half for piece, result in results if result == "undecided" for half in _halves(piece)]
        return harmless if harmless and self._try(harmless) == ["good"] else ()

    def fewest(self, cure: Values) -> Values:
        """Narrows a cure until none of its values can be left out."""
        # Mostly one value is the cause. Then a half that is no cure need not have the other half tried.
        guess = cure
        while halves := _halves(guess):
            guess = halves[0] if self._try(halves[0]) == ["good"] else halves[1]
        cure = guess if self._try(guess) == ["good"] else self._needed(cure, ())
        while len(cure) > 1 and "good" in (results := self._try(*(smaller := _without_each(cure)))):
            cure = smaller[results.index("good")]
        return tuple(sorted(cure))

    def _needed(self, values: Values, kept: Values) -> Values:
        """Returns those of the values that `kept` needs to be a cure. With all of them, it is one."""
        if not (halves := _halves(values)):
            return values
        for half, verdict in zip(halves, self._try(*(kept + half for half in halves)), strict=True):
            if verdict == "good":
                return self._needed(half, kept)
        first = self._needed(halves[0], kept + halves[1])
        return first + self._needed(halves[1], kept + first)

    def has_doubts(self, cure: Values) -> bool:
        return len(cure) > 1 and "undecided" in self._try(*_without_each(cure))


def _halves(values: Values) -> list[Values]:
    return [values[: len(values) // 2], values[len(values) // 2 :]] if len(values) > 1 else []


def _without_each(values: Values) -> list[Values]:
    return [values[:n] + values[n + 1 :] for n in range(len(values))]


def among_steps(verdicts: Verdicts, starts: Sequence[Mapping[str, Any]], samples: int) -> Conclusion:
    """Finds the last start from which a re-run can still end well."""
    low, high = -1, len(starts)  # the thread as it ended is bad
    skipped: set[int] = set()
    counts: dict[int, Counter[Verdict]] = {}
    while untried := [number for number in range(low + 1, high) if number not in skipped]:
        # A later start has less to run, and so fewer calls that nothing answers.
        untried = [number for number in untried if number > max(skipped, default=-1)] or untried
        middle = untried[len(untried) // 2]
        probes = [Probe(middle, sample=n, is_reference=True) for n in range(samples)]
        count = counts[middle] = Counter(verdicts.of(*probes))
        # A model that is right only now and then must count, and a rare stroke of luck must not.
        if 3 * count["good"] >= samples:
            low = middle
        elif 3 * (count["good"] + count["undecided"]) >= samples:
            skipped.add(middle)
        else:
            high = middle

    def tally(number: int) -> str:
        return f"{counts[number]['good']} of {samples} from step {starts[number]['step']}"

    if unsure := [str(starts[number]["step"]) for number in range(low + 1, high)]:
        known = f" Re-runs that ended well: {tally(low)}." if low >= 0 else ""
        return Conclusion(f"Too many re-runs are undecided from these steps: {', '.join(unsure)}.{known}")
    if low < 0:
        return Conclusion(f"No step was found from which a re-run ends well. Those that did: {tally(0)}.")
    tallies = " and ".join(map(tally, filter(counts.__contains__, (low, high))))
    text = f"Step {starts[low]['step']} is the last from which a re-run still ends well. Those that did: {tallies}."
    probes = [Probe(low, sample=n, is_reference=True) for n in range(samples)]
    culprit = {"step": starts[low]["step"], "checkpoint_id": starts[low]["at"]}
    return Conclusion(text, culprit, next(probe for probe in probes if verdicts.known[probe] == "good"))
