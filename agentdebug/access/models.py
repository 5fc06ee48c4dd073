from typing import Any, ClassVar

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models

from agentdebug.core.fields import AnyText, JsonText

ROLES = ("viewer", "operator", "approver", "admin")  # each includes those before it
NO_ROLE = "none"  # for someone who has only what they were granted
PERMISSIONS = ("reveal", "memory")  # an administrator has them all


def includes(role: str, right: str) -> bool:
    """A right is a role or a permission."""
    ranks = (NO_ROLE, *ROLES)
    return ranks.index(role) >= ranks.index("admin" if right in PERMISSIONS else right)


class Users(BaseUserManager["User"]):
    def create_superuser(self, name: str, password: str | None = None, **_: Any) -> "User":
        user = self.model(name=name, role="admin")
        user.set_password(password)
        user.save()
        return user


class User(AbstractBaseUser):
    name = models.CharField(max_length=150, unique=True)
    role = models.CharField(max_length=20, choices=[(role, role) for role in (NO_ROLE, *ROLES)])
    is_active = models.BooleanField(default=True)
    demo = models.BooleanField(default=False)  # can sign in to the demo only
    vouched_at = models.DateTimeField(null=True)  # for a user of single sign-on: their last sign-in at the provider

    USERNAME_FIELD = "name"
    objects: ClassVar[Users] = Users()

    def has_role(self, role: str) -> bool:
        """On every source. `roles.allowed` knows of grants too."""
        return self.is_active and includes(self.role, role)

    @property
    def can_operate(self) -> bool:
        return self.has_role("operator")


class Grant(models.Model):
    """A role on one source, on one of its threads, or on those whose metadata has given values."""

    user = models.ForeignKey(User, models.CASCADE, related_name="grants")
    role = models.CharField(max_length=20)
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

    user = models.ForeignKey(User, models.CASCADE)
    kind = models.CharField(max_length=10)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()


class AuditEntry(models.Model):
    """`body` is what the chain signs. The other columns repeat parts of it, for searching."""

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
    """One row. Updating it makes writers take turns."""

    seq = models.BigIntegerField(default=0)
    mac = models.CharField(max_length=64, default="")
