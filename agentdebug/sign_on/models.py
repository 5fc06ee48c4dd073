from django.db import models

from agentdebug.access.models import User
from agentdebug.core.fields import AnyText


class Identity(models.Model):
    """Links a user to their subject at the provider. Names and addresses change hands, so they identify nobody."""

    user = models.OneToOneField(User, models.CASCADE, primary_key=True, related_name="+")
    key = models.CharField(max_length=32, unique=True)  # of the issuer and the subject
    issuer = AnyText()
    subject = AnyText()
