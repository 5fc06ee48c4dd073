"""The forms of signing in."""

from django.utils.http import url_has_allowed_host_and_scheme

from agentdebug.web.forms import ExactText, PageForm


class DestinationForm(PageForm):
    """Reads where to go after signing in. Anything but a path on this site is replaced by the inbox."""

    next = ExactText(required=False)

    def clean_next(self) -> str:
        path: str = self.cleaned_data["next"]
        return path if path.startswith("/") and url_has_allowed_host_and_scheme(path, None) else "/"
