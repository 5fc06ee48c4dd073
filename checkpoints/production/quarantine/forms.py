"""The forms with which a thread is quarantined or released, and a fence is installed or removed."""

from agentdebug.web.forms import ExactText, PageForm
from checkpoints.production.common.forms import action_field


class QuarantineForm(PageForm):
    """A POST that names no action asks for a quarantine, which is refused without a reason."""

    action = action_field("quarantine", "release", required=False)
    reason = ExactText(required=False)


class FenceForm(PageForm):
    action = action_field("install", "remove")
