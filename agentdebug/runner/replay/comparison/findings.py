"""Puts into words what a fork notices when it compares today's code with the source."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ...protocol.results import Finding, FindingKind
from ...protocol.rows import Packed, packed
from ..answers.calls import ASPECTS, ModelCall
from ..attempts import Attempt
from ..learnt import RequestAspects

_NAMED, _QUOTED = 4, 300


def finding(kind: FindingKind, attempt: "Attempt | None", cause: str, text: str = "") -> Finding:
    """Builds a finding. `cause` must hold nothing of one thread, so that threads can be grouped by it."""
    step = attempt.position[0][0] if attempt and attempt.position else None
    return {"kind": kind, "step": step, "cause": cause, "text": text or f"{cause[:1].upper()}{cause[1:]}."}


def where(attempt: Attempt) -> str:
    return f"`{' > '.join(attempt.path)}`"


def listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(f"`{name}`" for name in names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")


def changed_request(attempt: Attempt, call: ModelCall, was: RequestAspects) -> Finding:
    aspects = [words for aspect, words in ASPECTS.items() if was[aspect] != call.request[aspect]]
    if was["model"] != call.request["model"]:  # another model has other parameters
        aspects = [words for words in aspects if words != ASPECTS["parameters"]]
    cause = f"{' and '.join(aspects)} changed in {where(attempt)}"
    return {**finding("request", attempt, cause), "content": for_server({"was": was, "now": call.request})}


def new_request(attempt: Attempt) -> Finding:
    cause = f"what {where(attempt)} asks the model has changed since the export"
    return {**finding("unverified", attempt, cause), "name": cause}


def other_model(attempt: Attempt, call: ModelCall, was: str) -> Finding:
    cause = f"`.env` now names the model `{call.name}`, where `{was}` answered"
    return finding("unverified", attempt, cause, f"{cause}. To replay with that model, name it with --env.")


def changed_error(attempt: Attempt, was: str, now: str) -> Finding:
    if not now:
        return finding("diverged", attempt, f"{where(attempt)} no longer fails")
    before = f"raised {was[:_QUOTED]}" if was else "did not fail"
    cause = f"{where(attempt)} now raises {type(attempt.error).__name__}"
    return finding("diverged", attempt, cause, f"{where(attempt)} now raises {now[:_QUOTED]}, where it {before}.")


def changed_code(kind: FindingKind, attempt: Attempt, name: str, labels: list[str], problem: str = "") -> Finding:
    """Builds a finding for changed code. The labels are places in the project, such as "tools.py: refund"."""
    cause = f"the code of {name} changed"
    places = listed(label for label in labels if ": " in label) or labels[0]
    text = f"The code of {name} has changed ({places}){problem and ', and '}{problem}."
    return {**finding(kind, attempt, cause, text), "name": name}


def for_server(parts: Mapping[str, Any]) -> Packed:
    """Packs values so that the server can decode them like any stored value."""

    def storable(value: Any) -> Any:
        try:
            serde.dumps_typed(value)
        except TypeError:
            return ascii(value)
        return value

    serde = JsonPlusSerializer()
    return packed(serde.dumps_typed({name: storable(value) for name, value in parts.items()}))
