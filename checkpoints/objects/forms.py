"""The form of the pages for a value in S3."""

from django import forms

from agentdebug.web.forms import ExactText
from checkpoints.threads.forms import StepQuery


class ObjectQuery(StepQuery):
    path = ExactText(required=False)  # where the pointer lies in the state
    verify = forms.BooleanField(required=False)
