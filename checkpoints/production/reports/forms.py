"""The query of the recovery report."""

from agentdebug.core.parsing import parse_time
from agentdebug.web.forms import ExactText, field_errors
from checkpoints.production.common.forms import ThreadQuery


class ReportQuery(ThreadQuery):
    since = ExactText(required=False, strip=True)
    format = ExactText(required=False)

    def clean_since(self) -> str:
        text: str = self.cleaned_data["since"]
        with field_errors():
            parse_time(text, "The start of the report")
        return text
