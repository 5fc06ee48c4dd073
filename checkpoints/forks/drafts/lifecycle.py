"""Keeps a person's draft of a thread: finds it, stores it, runs it, and fills it again from a fork."""

from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from agentdebug import config
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.access.roles import require
from agentdebug.core import encryption
from agentdebug.core.errors import Conflict, NotFound
from agentdebug.core.fields import key_of
from checkpoints.forks import lifecycle as forks
from checkpoints.forks.models import Draft, Fork
from checkpoints.history.diffs import Change
from checkpoints.history.storage.rows import Ref

_OPTIONS = ("as_node", "follow", "context", "live", "memory", "base")
_CHANGED = "The draft was changed in another window. Look at it again."


def exists(source: str, thread_id: str, user: User) -> bool:
    return _stored(source, thread_id, user).exists()


def _stored(source: str, thread_id: str, user: User) -> QuerySet[Draft]:
    return Draft.objects.filter(user=user, key=key_of(source, thread_id), expires_at__gt=timezone.now())


def of_thread(source: str, thread_id: str, *, by: User) -> Draft:
    """Returns the person's draft of a thread or a fork. If they have none, it is an empty one that is not stored."""
    require(by, "operator", "edit this thread", Place(source, thread_id))
    draft = _stored(source, thread_id, by).first()
    if draft and draft.encrypted_with and not encryption.has_key(draft.encrypted_with):
        raise Conflict(encryption.NO_KEY)
    return draft or empty(source, thread_id, by)


def empty(source: str, thread_id: str, user: User) -> Draft:
    production, production_id = forks.production_of(source, thread_id)
    parent_id = thread_id if source == config.SANDBOX_SOURCE else ""
    key = key_of(source, thread_id)
    return Draft(user=user, key=key, source=production, thread_id=production_id, parent_id=parent_id)


def as_seen(source: str, thread_id: str, revision: str, *, by: User) -> Draft:
    """Returns the draft if it is still as a page showed it, so that nothing is run that the person did not see."""
    draft = of_thread(source, thread_id, by=by)
    if not draft.pk:
        raise NotFound("You have no draft of this thread any more. It was discarded or proposed, or it has expired.")
    if draft.revision != revision:
        raise Conflict(_CHANGED)
    return draft


def changes_of(draft: Draft) -> list[Change]:
    return [Change(edit["kind"], tuple(edit["path"]), new=edit["new"]) for edit in draft.edits]


def set_changes(draft: Draft, changes: Sequence[Change]) -> None:
    draft.edits = [{"kind": change.kind, "path": list(change.path), "new": change.new} for change in changes]


def start_of(draft: Draft) -> Ref:
    return Ref(draft.copied_from[1], draft.ns, draft.checkpoint_id)


def store(draft: Draft) -> None:
    """Saves a changed draft. One that has become empty is deleted."""
    seen, draft.fork_id, draft.expires_at = draft.revision, "", forks.expiry(draft.source)
    rows = Draft.objects.filter(user=draft.user, key=draft.key)
    try:
        with transaction.atomic():
            if not rows.filter(revision=seen).delete()[0] and draft.pk:
                raise Conflict(_CHANGED)
            rows.filter(expires_at__lte=timezone.now()).delete()
            draft.pk, draft.revision = None, Draft().revision
            if draft.edits or draft.fakes or draft.replies or draft.options:
                draft.save(force_insert=True)
    except IntegrityError:
        raise Conflict(_CHANGED) from None


def discard(source: str, thread_id: str, *, by: User) -> None:
    Draft.objects.filter(user=by, key=key_of(source, thread_id)).delete()


def experiment_of(draft: Draft, at: str, **options: Any) -> forks.Experiment:
    given = {"changes": changes_of(draft), "fakes": draft.fakes, "replies": draft.replies}
    return forks.Experiment(at=at, **{**given, **draft.options, **options})


def note_run(draft: Draft, fork: Fork) -> None:
    Draft.objects.filter(pk=draft.pk, revision=draft.revision).update(fork_id=fork.pk)


def reopen(fork: Fork, *, by: User) -> Draft:
    """Replaces the person's draft with all that was asked of a fork."""
    require(by, "operator", "edit this thread", Place(*fork.copied_from))
    fork.must_be_readable()
    draft = empty(*fork.copied_from, by)
    draft.ns, draft.checkpoint_id, draft.encrypted_with = fork.ns, fork.checkpoint_id, fork.encrypted_with
    draft.edits = [{key: edit[key] for key in ("kind", "path", "new")} for edit in fork.edits]
    draft.fakes, draft.replies = fork.fakes, fork.replies
    draft.options = {name: value for name in _OPTIONS if (value := getattr(fork, name))}
    with transaction.atomic():
        discard(*fork.copied_from, by=by)
        store(draft)
        note_run(draft, fork)
    return draft


def has_unrun_changes(source: str, thread_id: str, user: User) -> bool:
    return bool(_stored(source, thread_id, user).filter(fork_id="").exists())
