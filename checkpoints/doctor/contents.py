"""Checks for values that agentdebug cannot read, or that other systems will refuse."""

from collections.abc import Iterator

from checkpoints.doctor.case import Case
from checkpoints.doctor.findings import Finding
from checkpoints.history.storage.rows import NOT_LOADED
from checkpoints.history.values import form_of, walk


def unreadable(case: Case) -> Iterator[Finding]:
    """Finds values in the head's state that cannot be decoded."""
    whole = {"the checkpoint": case.state.unreadable} if case.state.unreadable else {}
    for key, value in (whole or case.state.channels).items():
        if form_of(value) == "$opaque" and value["$opaque"] != NOT_LOADED:
            yield Finding(
                "unreadable",
                "problem" if value["$opaque"] == "damaged" else "note",
                case.head.header.ref,
                f"{'The checkpoint' if whole else f'`{key}`'} cannot be read. {value['reason']}",
                "The other checks did not see it.",
            )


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
