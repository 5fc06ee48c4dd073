"""The form of the health page."""

from django import forms

from agentdebug.health.page import PERIODS
from agentdebug.web.forms import ExactText, PageForm, WholeNumber


class HealthQuery(PageForm):
    source = ExactText(required=False)
    days = WholeNumber()

    def clean_days(self) -> int:
        days: int = self.cleaned_data["days"] or 1
        if days not in PERIODS:
            raise forms.ValidationError(f"The number of days must be one of: {', '.join(map(str, PERIODS))}.")
        return days
