"""Works out what a history proves about an activity. It keeps only the last attempt, and only once that has ended."""

from typing import Any

from checkpoints.sources.base.event_logs import SideEffect, printable
from checkpoints.sources.temporal.events import Event, failure_text, is_named, name_of, seconds, value_of

_PATIENCE_SECONDS = 15 * 60
_LOCAL_MARKERS = ("core_local_activity", "LocalActivity")


def requested(event: Event) -> SideEffect:
    """Returns the side effect that a scheduled activity or Nexus operation stands for, with no outcome yet."""
    details = event.details
    if "activityType" in details:
        label = printable(details.get("activityId", ""))
        # The default id is a running number, which says nothing.
        return SideEffect(
            name_of(details["activityType"]),
            value_of(details.get("input")),
            event.time,
            label=None if label.isdigit() else label,
        )
    name = printable(f"{details.get('service')}.{details.get('operation')}")  # a Nexus operation
    return SideEffect(name, _nexus_value(details.get("input")), event.time)


def _nexus_value(payload: Any) -> Any:
    return value_of({"payloads": [payload]}) if payload else None


def _earlier(attempt: int, failure: Any) -> str:
    if attempt < 2:
        return ""
    which = "Attempt 1" if attempt == 2 else f"The last of {attempt - 1:,} earlier attempts"
    return f"{which} ended with {failure_text(failure) or 'an error that is not on record'}"


def ended(scheduled: Event, started: Event | None, end: Event) -> SideEffect:
    """Returns an ended activity with its outcome. It counts as failed only if it cannot have had its effect."""
    attempt = int(started.details.get("attempt", 1)) if started else 0
    failure = end.details.get("failure") or {}
    earlier = _earlier(attempt, started.details.get("lastFailure")) if started else ""
    call = requested(scheduled)._replace(ended=end.time, earlier=earlier)
    if end.kind.endswith("Completed"):
        read = _nexus_value if end.kind.startswith("nexus") else value_of
        return _completed(call, read(end.details.get("result")), attempt)
    if end.kind.endswith("Canceled"):
        return call._replace(error="Cancelled", caveat="It was cancelled, which does not undo what it had done.")
    call = call._replace(error=failure_text(failure) or "It failed without a message")
    if end.kind.endswith("TimedOut"):
        waiting = is_named((failure.get("timeoutFailureInfo") or {}).get("timeoutType"), "SCHEDULE_TO_START")
        if waiting and not started and not failure.get("cause"):  # an earlier attempt would be its cause
            return call._replace(state="failed", caveat="No worker ever took it.")
        return call._replace(caveat="It timed out, and a timeout does not stop or undo the work.")
    return _failed(call, failure, attempt, is_named(end.details.get("retryState"), "NON_RETRYABLE_FAILURE"))


def _completed(call: SideEffect, result: Any, attempt: int) -> SideEffect:
    caveat = f"It succeeded on attempt {attempt:,}. An earlier attempt may have had its effect too."
    return call._replace(state="confirmed", result=result, caveat=caveat if attempt > 1 else "")


def _failed(call: SideEffect, failure: dict[str, Any], attempt: int, final: bool) -> SideEffect:
    final = final or bool((failure.get("applicationFailureInfo") or {}).get("nonRetryable"))
    if final and attempt == 1:
        return call._replace(state="failed", caveat="Its only attempt ended with an error marked as non-retryable.")
    if final and attempt > 1:
        return call._replace(caveat="Its last attempt was refused, but an earlier one may have had its effect.")
    return call._replace(caveat="It raised an error, which may have come after its effect.")


def unfinished(scheduled: Event, description: dict[str, Any] | None, *, running: bool) -> SideEffect:
    """Returns an activity that has no end in the history, with a caveat that says why its outcome is unknown."""
    call = requested(scheduled)
    if not running:
        return call._replace(caveat="Its run ended before it answered.")
    call = call._replace(running=True)
    pending = (description or {}).get("pendingActivities") or ()
    now: dict[str, Any] = next(
        (item for item in pending if item.get("activityId") == scheduled.details.get("activityId")), {}
    )
    if (attempt := int(now.get("attempt", 1))) > 1:
        earlier = _earlier(attempt, now.get("lastFailure"))
        return call._replace(caveat="It has failed at least once, and is being retried.", earlier=earlier)
    allowed = min(seconds(scheduled.details.get("startToCloseTimeout")) or _PATIENCE_SECONDS, _PATIENCE_SECONDS)
    return call._replace(
        caveat="It has no result yet, and the history shows no attempt until the last one has ended.",
        problem_from=scheduled.time.timestamp() + allowed,
    )


def local(marker: Event) -> SideEffect | None:
    """Returns the local activity that a marker records, or None for another marker.

    The marker is left when the activity ends, in a shape that depends on the SDK.
    """
    if marker.details.get("markerName") not in _LOCAL_MARKERS:
        return None
    parts = {key: value_of(part) for key, part in (marker.details.get("details") or {}).items()}
    data = parts["data"] if type(parts.get("data")) is dict else {}
    name = data.get("activity_type") or data.get("ActivityType") or parts.get("type") or "(local activity)"
    attempt = int(data.get("attempt") or data.get("Attempt") or 1)
    call = SideEffect(
        printable(name), parts.get("input"), marker.time, ended=marker.time, earlier=_earlier(attempt, None)
    )
    if failure := marker.details.get("failure"):
        call = call._replace(error=failure_text(failure) or "It failed without a message")
        return _failed(call, failure.get("cause") or failure, attempt, False)
    return _completed(call, parts.get("result"), attempt)
