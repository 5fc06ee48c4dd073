"""The searches of a bisection, against made-up verdicts."""

from hypothesis import given
from hypothesis import strategies as st

from checkpoints.forks.bisections import searches
from checkpoints.forks.bisections.searches import Pending, Verdicts


def run(search, verdict_of, *arguments):
    known = {}
    while True:
        try:
            return search(Verdicts(known), *arguments), known
        except Pending as pending:
            known |= {probe: verdict_of(probe) for probe in pending.probes}


def line(count):
    return [{"id": str(n), "parents": [str(n - 1)], "subject": ""} for n in range(1, count + 1)]


@given(st.integers(1, 16), st.permutations(["good", "bad"]))
def test_sixteen_commits_take_at_most_six_trials(culprit, sides):
    found, known = run(searches.among_commits, lambda probe: sides[int(probe.commit) >= culprit], "0", line(16))
    assert (found.culprit["commit"], len(known) <= 6, known[found.cure]) == (str(culprit), True, "good")


@given(st.integers(1, 16), st.sets(st.integers(0, 16), max_size=6))
def test_an_undecided_commit_is_never_blamed_and_hides_only_its_neighbour(culprit, broken):
    def verdict_of(probe):
        return "undecided" if int(probe.commit) in broken else "bad" if int(probe.commit) >= culprit else "good"

    found, _ = run(searches.among_commits, verdict_of, "0", line(16))
    assert found.culprit is None or found.culprit["commit"] == str(culprit)
    if broken & {culprit - 1, culprit}:
        assert found.culprit is None
    elif not broken & {0, 16}:
        assert found.culprit


def test_the_culprit_is_found_inside_a_merged_branch():
    parents = {"a": ["0"], "b1": ["0"], "b2": ["b1"], "b3": ["b2"], "m": ["a", "b3"], "z": ["m"]}
    commits = [{"id": id_, "parents": before, "subject": ""} for id_, before in parents.items()]
    found, _ = run(
        searches.among_commits, lambda p: "bad" if p.commit in ("b2", "b3", "m", "z") else "good", "0", commits
    )
    assert found.culprit["commit"] == "b2"


def values(count):
    return [{"step": 0, "paths": [f"v{n}" for n in range(count)]}]


@given(st.sets(st.integers(0, 63), min_size=1, max_size=3))
def test_just_the_needed_values_are_found_and_one_of_64_takes_at_most_14_trials(needed):
    found, known = run(searches.among_values, lambda p: "good" if needed <= set(p.values) else "bad", values(64))
    assert (found.culprit["paths"], known[found.cure]) == ([f"v{n}" for n in sorted(needed)], "good")
    assert len(needed) > 1 or len(known) <= 14


@given(st.integers(0, 63), st.integers(0, 63))
def test_a_value_that_leaves_forks_undecided_does_not_hide_the_cure(needed, blocking):
    def verdict_of(probe):
        return "undecided" if blocking in probe.values else "good" if needed in probe.values else "bad"

    found, _ = run(searches.among_values, verdict_of, values(64))
    assert (found.culprit and found.culprit["paths"]) == (None if needed == blocking else [f"v{needed}"])


def test_no_value_is_blamed_if_the_unchanged_fork_is_not_bad():
    for unchanged in ("good", "undecided"):
        found, _ = run(searches.among_values, lambda probe, v=unchanged: "good" if probe.values else v, values(4))
        assert found.culprit is None


@given(st.integers(-1, 19), st.sets(st.integers(0, 19), max_size=4))
def test_the_last_good_step_is_found_although_the_model_is_mostly_wrong(last, undecided):
    def verdict_of(probe):
        return (
            "undecided" if probe.start in undecided else "good" if probe.start <= last and probe.sample == 1 else "bad"
        )

    found, _ = run(searches.among_steps, verdict_of, [{"step": n, "at": ""} for n in range(20)], 3)
    provable = last >= 0 and not undecided & {last, last + 1}
    assert (found.culprit and found.culprit["step"]) == (last if provable else None)


@given(st.lists(st.integers(1, 64), max_size=11), st.integers(0, 11), st.integers(0, 63))
def test_one_of_64_takes_at_most_14_trials_whatever_differs_at_other_steps(others, at, needed):
    counts = [*others[:at], 64, *[64] * len(others[at:])]
    starts = [{**values(count)[0], "step": step} for step, count in enumerate(counts)]
    at = min(at, len(others))
    found, known = run(
        searches.among_values, lambda p: "good" if p.start >= at and needed in p.values else "bad", starts
    )
    assert (found.culprit, len(known) <= 14) == ({"paths": [f"v{needed}"], "step": at}, True)


def test_a_value_that_cures_only_alone_is_still_found():
    starts = [values(8)[0], {**values(64)[0], "step": 1}]
    found, _ = run(searches.among_values, lambda p: "good" if (p.start, p.values) == (0, (3,)) else "bad", starts)
    assert found.culprit == {"paths": ["v3"], "step": 0}


def test_a_live_models_luck_blames_no_value_and_no_commit():
    def lucky(is_changed):
        return lambda probe: "good" if is_changed(probe) or probe.sample == 2 else "bad"

    by_value, _ = run(searches.among_values, lucky(lambda probe: probe.values), values(1), 3)
    by_commit, _ = run(searches.among_commits, lucky(lambda probe: probe.commit == "1"), "0", line(1), 3)
    assert (by_value.culprit, by_commit.culprit) == (None, None)
    assert "3 of 3 with `v0` and 1 of 3 with no change" in by_value.text
