"""The forms with which a thread is quarantined or released, and a fence is installed or removed."""

from agentdebug.web.forms import Action, ExactText, PageForm


class QuarantineForm(PageForm):
    """A POST that names no action asks for a quarantine. Either action is refused without a reason."""

    action = Action("quarantine", "release", required=False)
    reason = ExactText(required=False)


class FenceForm(PageForm):
    action = Action("install", "remove")
