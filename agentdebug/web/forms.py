"""Defines the base class of every page's form, and the fields that several apps use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django import forms
from django.core.validators import ProhibitNullCharactersValidator
from django.forms.renderers import TemplatesSetting
from django.http import HttpRequest, QueryDict

from agentdebug.core.errors import BadInput, Conflict, Denied, Unavailable
from agentdebug.core.parsing import parse_time


class Renderer(TemplatesSetting):
    field_template_name = "_field.html"


class PageForm(forms.Form):
    """Reads a page's query or its POST. A template shows a field, with its error, as `form.name.as_field_group`."""

    refused_with = 400

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"label_suffix": "", **options})

    @property
    def http_status(self) -> int:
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


def posted(request: HttpRequest) -> QueryDict | None:
    """Returns the data to bind a page's form to. An empty POST is bound too, so that it is refused."""
    return request.POST if request.method == "POST" else None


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


class Action(forms.ChoiceField):
    """Takes the name of the button that was pressed, and refuses any other."""

    def __init__(self, *names: str, **options: Any) -> None:
        unknown = "The request names no action that this page has. Reload the page and press one of its buttons."
        messages = dict.fromkeys(("required", "invalid_choice"), unknown)
        choices = [(name, name) for name in names]
        super().__init__(choices=choices, error_messages=messages, widget=forms.HiddenInput, **options)


class Filter(ExactText):
    """A small, optional box in a row of filters."""

    def __init__(self, label: str, size: int = 10, **attributes: str) -> None:
        super().__init__(label=label, required=False, strip=True, widget=forms.TextInput({"size": size, **attributes}))


class TimeFilter(Filter):
    """Takes an age or a time. It stays text, so that an age in a link keeps counting back from the present."""

    def validate(self, value: str) -> None:
        with field_errors():
            parse_time(value, "The time")


class TextList(forms.Field):
    """Takes every value that was sent under one name. A template writes the inputs itself."""

    widget = forms.SelectMultiple

    def __init__(self) -> None:
        super().__init__(required=False)


class Option(forms.ChoiceField):
    """Takes one of a few fixed words, or nothing. Its error lists the words."""

    def __init__(self, what: str, words: Iterable[str], **options: Any) -> None:
        words = [word for word in words if word]
        super().__init__(
            choices=[(word, word) for word in words],
            required=False,
            error_messages={"invalid_choice": f"The {what} must be one of: {', '.join(words)}."},
            **options,
        )
