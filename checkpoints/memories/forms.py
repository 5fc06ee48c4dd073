"""The forms of the pages for long-term memory."""

from agentdebug.web.forms import Action, ExactText, PageForm, WholeNumber


class MemoryListQuery(PageForm):
    namespace = ExactText(required=False)
    q = ExactText(required=False, strip=True)
    offset = WholeNumber()  # how many items to skip
    namespaces = WholeNumber()  # how many namespaces to skip


class MemoryItemQuery(PageForm):
    namespace = ExactText(required=False)
    key = ExactText(required=False)


class MemoryRevealForm(PageForm):
    action = Action("reveal")
