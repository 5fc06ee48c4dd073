from typing import Any, ClassVar

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models

from agentdebug.fields import AnyText

ROLES = ("viewer", "operator", "approver", "admin")  # each includes those before it


class Users(BaseUserManager["User"]):
    def create_superuser(self, name: str, password: str | None = None, **_: Any) -> "User":
        user = self.model(name=name, role="admin")
        user.set_password(password)
        user.save()
        return user


class User(AbstractBaseUser):
    name = models.CharField(max_length=150, unique=True)
    role = models.CharField(max_length=20, choices=[(role, role) for role in ROLES])
    is_active = models.BooleanField(default=True)
    demo = models.BooleanField(default=False)  # can sign in to the demo only

    USERNAME_FIELD = "name"
    objects: ClassVar[Users] = Users()

    def has_role(self, role: str) -> bool:
        return self.is_active and ROLES.index(self.role) >= ROLES.index(role)

    @property
    def can_operate(self) -> bool:
        return self.has_role("operator")


class Credential(models.Model):
    """An API token or a one-time sign-in link. Only its hash is kept."""

    user = models.ForeignKey(User, models.CASCADE)
    kind = models.CharField(max_length=10)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)


class AuditEntry(models.Model):
    """`body` is what the chain signs. The other columns repeat parts of it, for searching."""

    seq = models.BigIntegerField(primary_key=True)
    body = models.TextField()
    mac = models.CharField(max_length=64)
    key_id = models.CharField(max_length=16)
    actor = models.CharField(max_length=150, db_index=True)
    action = models.CharField(max_length=60, db_index=True)
    thread_id = AnyText(default="")


class AuditHead(models.Model):
    """One row. Updating it makes writers take turns."""

    seq = models.BigIntegerField(default=0)
    mac = models.CharField(max_length=64, default="")
