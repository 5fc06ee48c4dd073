"""Defines the base class of every page's form, and the fields that several apps use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django import forms
from django.core.validators import ProhibitNullCharactersValidator
from django.forms.renderers import TemplatesSetting

from agentdebug.core.errors import BadInput, Conflict, Denied, Unavailable


class Renderer(TemplatesSetting):
    field_template_name = "_field.html"


class PageForm(forms.Form):
    """Reads a page's query or its POST. A template shows a field, with its error, as `form.name.as_field_group`."""

    refused_with = 400

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"label_suffix": "", **options})

    @property
    def status(self) -> int:
        """Returns the HTTP status of a page that shows this form."""
        return self.refused_with if self.errors else 200

    def checked(self) -> dict[str, Any]:
        """Returns the cleaned values, or raises `BadInput`. Use it where the page has no field to show an error at."""
        if not self.is_valid():
            name, errors = next(iter(self.errors.items()))
            raise BadInput(f"{name}: {errors[0]}" if name in self.fields else str(errors[0]))
        return self.cleaned_data

    @contextmanager
    def refusals(self, field: str | None = None) -> Iterator[None]:
        """Turns a use case's refusal into an error of the form, so that the page keeps what was typed."""
        try:
            yield
        except (BadInput, Conflict, Denied, Unavailable) as refusal:
            self.refused_with = refusal.status
            self.add_error(field, str(refusal))


@contextmanager
def field_errors() -> Iterator[None]:
    """Turns a parser's `BadInput` into the error of the field that is being cleaned."""
    try:
        yield
    except BadInput as problem:
        raise forms.ValidationError(str(problem)) from None


class ExactText(forms.CharField):
    """Reads text exactly, with its spaces and NUL characters. Use it for the agent's names, such as a thread's id."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"strip": False, **options})
        self.validators = [each for each in self.validators if not isinstance(each, ProhibitNullCharactersValidator)]


class WholeNumber(forms.IntegerField):
    """Reads a count, an offset or an id that fits a database's integer. A value that is left out is 0."""

    def __init__(self, **options: Any) -> None:
        options = {"required": False, "min_value": 0, "max_value": 10**17, **options}
        super().__init__(**options)

    def clean(self, value: Any) -> int:
        return super().clean(value) or 0
