"""Records about a thread whose state changes only by a conditional, audited update."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from django.db import models, transaction
from django.utils import timezone

from agentdebug.access.audit import WORKER, record
from agentdebug.access.models import User
from agentdebug.access.places import Place
from agentdebug.core import encryption
from agentdebug.core.errors import Conflict, NotFound
from agentdebug.core.fields import AnyText
from agentdebug.masking import mask_text


def state_field(states: type[models.TextChoices]) -> "models.CharField[str, str]":
    """The `state` column of a record that has these states."""
    return models.CharField(max_length=20, db_index=True, choices=states.choices)


class Record(models.Model):
    """A subclass names its states in a `TextChoices`, and says in `transitions` which may follow each."""

    transitions: ClassVar[Mapping[str, Collection[str]]]

    source = models.CharField(max_length=64)
    thread_id = AnyText()
    state = models.CharField(max_length=20, db_index=True)
    message = AnyText(default="")  # why it is in that state
    created_by = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    encrypted_with: str = ""  # a model with private fields makes this a field: the id of their key

    objects: ClassVar[models.Manager[Self]] = models.Manager()

    class Meta:
        abstract = True

    @classmethod
    def find(cls, pk: str | int) -> Self:
        try:
            return cls.objects.select_related("created_by").get(pk=pk)
        except (cls.DoesNotExist, ValueError, OverflowError):
            raise NotFound(f"There is no {cls._meta.model_name} {pk}.") from None

    @classmethod
    def latest(cls, source: str = "", thread_id: str = "") -> models.QuerySet[Self]:
        given = {"source": source.replace("\0", "?"), "thread_id": thread_id}
        found = cls.objects.filter(**{name: value for name, value in given.items() if value})
        return found.select_related("created_by").order_by("-created_at")

    @property
    def kind(self) -> str:
        return str(self._meta.model_name)

    @property
    def place(self) -> Place:
        return Place(self.source, self.thread_id)

    def audit(self, actor: User | str, event: str, **details: Any) -> None:
        record(actor, f"{self.kind}.{event}", source=self.source, thread_id=self.thread_id, id=self.pk, **details)

    def must_be_readable(self) -> None:
        """Raises if the key of its private fields is missing, since they would then read as empty."""
        if self.encrypted_with and not encryption.has_key(self.encrypted_with):
            raise Conflict(encryption.NO_KEY)

    def move(self, sources: Collection[str], state: str, by: User | str = WORKER, **changes: Any) -> bool:
        """Changes the state and audits that. Returns False if the record is no longer in one of the `sources`."""
        if barred := [old for old in sources if state not in self.transitions.get(old, ())]:
            raise ValueError(f"A {self.kind} cannot go from {barred[0]} to {state}.")
        changes |= {"state": state, "message": mask_text(changes.get("message", "")), "updated_at": timezone.now()}
        with transaction.atomic():
            moved = (
                type(self).objects.filter(pk=self.pk, state__in=sources).update(**encryption.as_stored(self, changes))
            )
            if moved:
                # The log outlives threads and is not encrypted, so it keeps nothing that the agent's code said.
                theirs = state == "failed" or changes.get("details") or self.encrypted_with
                self.audit(by, state, message="" if theirs else changes["message"][:300])
        self.refresh_from_db()
        return bool(moved)
