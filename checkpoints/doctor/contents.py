"""Checks for values that agentdebug cannot read, or that other systems will refuse."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.values import form_of, walk


def unreadable(case: Case) -> Iterator[Finding]:
    """Finds what cannot be decoded: values in the head's state, and the first such value of the steps before."""
    whole = {"the checkpoint": case.state.unreadable} if case.state.unreadable else {}
    for key, value in (whole or case.state.channels).items():
        if form_of(value) == "$opaque":
            yield Finding(
                "unreadable",
                "problem" if value["$opaque"] == "damaged" else "note",
                case.head.header.ref,
                f"{'The checkpoint' if whole else f'`{key}`'} cannot be read. {value['reason']}",
                "The other checks did not see it.",
            )
    told = {value["reason"] for value in (whole or case.state.channels).values() if form_of(value) == "$opaque"}
    earlier = [(step, key, value) for transcript in case.transcripts for step, key, value in transcript.unread]
    earlier += [
        (step, "", step.unreadable) for track in case.tracks for step in track.steps.values() if step.unreadable
    ]
    for step, key, value in earlier:
        if value["reason"] not in told:
            what = f"A value of `{key}`" if key else "A checkpoint"
            message = f"{what} in the thread's history cannot be read. {value['reason']}"
            yield Finding("unreadable", "note", step.header.ref, message, "The other checks did not see it.")
            break


def unportable(case: Case) -> Iterator[Finding]:
    """Finds NUL, NaN and infinity in the state of a failed or pending thread."""
    for key, value in case.state.channels.items() if case.status in ("failed", "pending") else ():
        for item in walk(value):
            odd = "a NUL character" if type(item) is str and "\0" in item else None
            if odd := "NaN or infinity" if form_of(item) == "$float" else odd:
                yield Finding(
                    "unportable-value",
                    "note",
                    case.head.header.ref,
                    f"`{key}` holds {odd}, which JSON encoders and PostgreSQL refuse.",
                    "Clean the value where it is made, and repair it in this thread.",
                    evidence=[f"{key} = {case.shown(value, (key,))}"],
                    facts={"key": key},
                )
                break


CHECKS = [unreadable, unportable]
