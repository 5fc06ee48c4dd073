"""Works out the runtime context of a resume. Checkpoints do not hold the context that the thread ran with."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.db import connection
from django.db.models import Count, Max, Sum
from django.utils.crypto import salted_hmac

from agentdebug import config
from agentdebug.config import SourceConfig
from agentdebug.core.errors import BadInput, Problem
from agentdebug.core.fields import escaped, key_of
from agentdebug.masking import mask
from agentdebug.masking.secret_values import secrets_in
from agentdebug.runner.protocol.results import ContextSchema
from checkpoints.forks.models import Fork
from checkpoints.production.models import Resume
from checkpoints.production.resumes.answer_forms import holds_mask
from checkpoints.production.resumes.reasons import Reason

_ByThread = dict[tuple[str, str], set[str]]  # the key is the database's key and the thread's id


def must_be_written_out(context: Mapping[str, Any] | None) -> None:
    """Refuses a context that was copied as it is shown, since the agent would take the mark for the secret."""
    if holds_mask(dict(context or {})):
        raise BadInput("The context holds a masked value. Write the value out.")


def as_written(resume: Resume, source: SourceConfig) -> dict[str, Any] | None:
    """Returns the proposal's context laid over the source's, with no variable filled in. None means neither has one."""
    if resume.context is None and source.production.context is None:
        return None
    return {**(source.production.context or {}), **(resume.context or {})}


def to_run_with(resume: Resume, source: SourceConfig) -> dict[str, Any] | None:
    """Returns the context for the run. Only the source's variables are filled in, so what was typed stays text."""
    if as_written(resume, source) is None:
        return None
    return {**(source.expand(source.production.context) or {}), **(resume.context or {})}


def reasons(resume: Resume, source: SourceConfig, schema: ContextSchema | None) -> Iterator[Reason]:
    """Yields the preflight's verdict on the context.

    `schema` has the `fields` of the graph's context, and those that are `required`. It is None if the graph takes no
    context.
    """
    if schema is None:
        return
    if (given := as_written(resume, source)) is None:
        example = json.dumps(dict.fromkeys(schema["fields"], "…"), ensure_ascii=False)
        text = (
            f"The graph takes a runtime context, which checkpoints do not hold. Propose the resume with one: {example}."
        )
        yield Reason("blocked", "Its context is not known", text, about="context")
    elif strangers := (resume.context or {}).keys() - set(schema["fields"]) if schema["fields"] else set():
        yield Reason("blocked", "The context does not fit", f"The graph's context has no field `{min(strangers)}`.")
    elif missing := set(schema["required"]) - given.keys():
        yield Reason("blocked", "The context does not fit", f"The graph's context needs `{min(missing)}`.")
    else:
        yield _what_is_assumed(resume, given, schema["fields"])


def _what_is_assumed(resume: Resume, given: dict[str, Any], fields: list[str]) -> Reason:
    shared, defaults = given.keys() - (resume.context or {}).keys(), set(fields) - given.keys()
    notes = [
        f"{heading}: {', '.join(f'`{name}`' for name in sorted(names))}."
        for heading, names in (
            ("From the source's config, for every thread", shared),
            ("Left at the default", defaults),
        )
        if names
    ]
    if notes:
        return Reason("cannot_tell", "Its context may not be the thread's", " ".join(notes), about="context")
    return Reason("safe", "Its context is given", "The proposal names each of its fields.", about="context")


def seal(resume: Resume, source: SourceConfig) -> str:
    """Returns a digest that changes with any field of the context, even a masked one, and gives no field away."""
    text = json.dumps(as_written(resume, source), sort_keys=True, default=str)
    return salted_hmac("context of a resume", text, algorithm="sha256").hexdigest()


def shown(resume: Resume, source: SourceConfig) -> dict[str, Any] | None:
    """Returns the context as the approver sees it."""
    masked: dict[str, Any] | None = mask(as_written(resume, source))
    return masked


def secrets_given(store_identity: str, thread_id: str) -> frozenset[str]:
    """Returns the secrets in the contexts that a thread or a fork was run with, as its errors may quote them."""
    if not store_identity:
        contexts = Fork.objects.filter(pk=escaped(thread_id)).values_list("context", flat=True)
        return frozenset(secrets_in(list(contexts)))
    # A resume can be proposed, approved and fail within one second.
    with connection.cursor() as cursor:  # the index asks for every thread, and building a query takes ten times as long
        cursor.execute(f"SELECT max(id) FROM {Resume._meta.db_table}")
        (newest,) = cursor.fetchone()
    of_resumes, configured = _recent_secrets(int(time.monotonic()), newest)
    return configured.union(of_resumes.get((key_of(store_identity), thread_id), ()))


@lru_cache(maxsize=1)
def _recent_secrets(second: int, newest_resume: int | None) -> tuple[_ByThread, frozenset[str]]:
    """Returns the secrets of resumes and of the config. The arguments are only the key of the cache."""
    configured: set[str] = set()
    for source in config.sources().values():
        for options in (source.production, source.sandbox):
            with suppress(Problem):  # it needs a variable that this process was not given
                configured |= secrets_in(source.expand([options.context, options.configurable]))
    # A context is never edited, only stored or erased. Either of those changes these figures.
    figures = Resume.objects.exclude(context=None).aggregate(Count("pk"), Sum("pk"), Max("created_at"))
    return _secrets_of_resumes(tuple(figures.values())), frozenset(configured)


@lru_cache(maxsize=1)
def _secrets_of_resumes(figures: tuple[object, ...]) -> _ByThread:
    """Reads and decrypts every context. The argument is only the key of the cache."""
    found: _ByThread = {}
    for store, thread_id, context in Resume.objects.exclude(context=None).values_list("store", "thread_id", "context"):
        found.setdefault((store, thread_id), set()).update(secrets_in(context))
    return found
