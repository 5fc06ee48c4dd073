"""Users, their grants and credentials, and the audit log."""

import unicodedata
from typing import Any, ClassVar

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models

from agentdebug.core.fields import AnyText, JsonText, escaped, key_of


class Role(models.TextChoices):
    """The roles, from the lowest to the highest. Each includes those before it."""

    NONE = "none", "none"  # for someone who has only what they were granted
    VIEWER = "viewer", "viewer"
    OPERATOR = "operator", "operator"
    APPROVER = "approver", "approver"
    ADMIN = "admin", "admin"


NO_ROLE = Role.NONE.value
ROLES = tuple(role.value for role in Role if role != Role.NONE)
PERMISSIONS = ("reveal", "memory")  # an administrator has them all


def includes(role: str, right: str) -> bool:
    """Tells whether a role gives a right, which is a role or a permission."""
    ranks = (NO_ROLE, *ROLES)
    return ranks.index(role) >= ranks.index(Role.ADMIN if right in PERMISSIONS else right)


def name_key(name: str) -> str:
    """Returns a key that is the same for names that differ only in case, or in how Unicode writes a letter."""
    return key_of(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()))


class Users(BaseUserManager["User"]):
    def named_like(self, name: str) -> "User | None":
        return self.filter(models.Q(name_key=name_key(name)) | models.Q(name=escaped(name))).first()

    def create_superuser(self, name: str, password: str | None = None, **_: Any) -> "User":
        user = self.model(name=name, name_key=name_key(name), role=Role.ADMIN)
        user.set_password(password)
        user.save()
        return user


class User(AbstractBaseUser):
    name = models.CharField(max_length=150, unique=True)
    # Keeps `Vera` from being added beside `vera`. A built-in user needs none, and the second of such a pair that
    # an earlier release let in has none.
    name_key = models.CharField(max_length=32, unique=True, null=True)  # noqa: DJ001
    role = models.CharField(max_length=20, choices=Role.choices)
    is_active = models.BooleanField(default=True)
    demo = models.BooleanField(default=False)  # can sign in to the demo only
    vouched_at = models.DateTimeField(null=True)  # for a user of single sign-on: their last sign-in at the provider

    USERNAME_FIELD = "name"
    objects: ClassVar[Users] = Users()

    def has_role(self, role: str) -> bool:
        """Tells whether the user has the role on every source. `roles.allowed` considers grants too."""
        return self.is_active and includes(self.role, role)

    @property
    def can_operate(self) -> bool:
        return self.has_role("operator")


class Grant(models.Model):
    """A role on one source, on one of its threads, or on those whose metadata has given values."""

    user = models.ForeignKey(User, models.CASCADE, related_name="grants")
    role = models.CharField(max_length=20, choices=Role.choices)
    permissions = JsonText(default=list)
    source = models.CharField(max_length=64)  # empty: every source
    thread_id = JsonText(null=True, default=None)
    metadata = JsonText(default=dict)
    origin = models.CharField(max_length=20, default="")  # what keeps it up to date, if no person does
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)

    def gives(self, right: str) -> bool:
        return right in self.permissions or includes(self.role, right)

    @property
    def whole_source(self) -> bool:
        return self.thread_id is None and not self.metadata


class Credential(models.Model):
    """An API token or a one-time sign-in link. Only its hash is kept."""

    class Kind(models.TextChoices):
        TOKEN = "token"
        LINK = "link"

    user = models.ForeignKey(User, models.CASCADE)
    kind = models.CharField(max_length=10, choices=Kind.choices)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()


class AuditEntry(models.Model):
    """One entry of the audit log. The chain signs `body`, and the other columns repeat parts of it for searching."""

    seq = models.BigIntegerField(primary_key=True)
    body = models.TextField()
    mac = models.CharField(max_length=64)
    key_id = models.CharField(max_length=16)
    # Set once text has been erased from the body. It signs what is left, and `mac` still carries the chain.
    seal = models.CharField(max_length=64, default="", db_default="")
    actor = models.CharField(max_length=150, db_index=True)
    action = models.CharField(max_length=60, db_index=True)
    thread_id = AnyText(default="")


class AuditHead(models.Model):
    """The single row that holds the end of the chain. Writers take turns by updating it."""

    seq = models.BigIntegerField(default=0)
    mac = models.CharField(max_length=64, default="")
