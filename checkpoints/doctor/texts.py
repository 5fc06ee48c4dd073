"""Recognises what a message's text really is: an error, a framework's stock sentence, or a tool call."""

import ast
import json
import re
from contextlib import suppress

from checkpoints.history.messages import text_of
from checkpoints.history.values import Value, fields_of

_STEP_LIMIT = re.compile(
    r"Sorry, need more steps to process this request"  # LangGraph's prebuilt agent
    r"|Model call limits? exceeded|(Tool|'[^']{1,100}' tool) call limit reached"  # LangChain's middleware
    r"|Agent stopped due to (iteration limit|max iterations)"  # LangChain's AgentExecutor
)
_OWN_STEP_LIMIT = re.compile(
    r"GraphRecursionError|recursion limit|r[au]n out of steps"
    r"|(max(imum)?( number of)? (steps|iterations|turns)|(step|iteration) limit)( \w+){0,3} (reached|exceeded)"
    r"|(reached|exceeded|hit)( \w+){0,2} (max(imum)?( number of)? (steps|iterations|turns)|(step|iteration) limit)",
    re.IGNORECASE,
)
_RETRIES_FAILED = re.compile(r"Model call failed after \d+ attempt")
_EXCEPTION = r"\b(\w+\.)*[A-Z]\w*(Error|Exception|Timeout)\s?[:(]|\bError code: \d{3}|Traceback \(most recent call last"
_ERROR = re.compile(
    rf"{_EXCEPTION}"
    r"|(?i:^\W{0,3}(\w+ ){0,2}(error|exception)"
    r"( (calling|generating|invoking|while|during|in|from) [\w '-]{1,50})?\s?[:\]]"
    r"|\b(an? (\w+ )?error (has )?occurred|(encountered|ran into|due to) an error)\b"
    r"|^(the )?(llm|model|api|request)( call| request)? failed\b)"
)
_NO_SUMMARY = re.compile(
    r"Previous conversation was too long to summarize|No previous conversation history"
    r"|(?i:^\W{0,3}(error|failed|unable|could not)( \w+){0,3} summar"
    r"|^\W{0,3}(no summary|summar\w+ (failed|error|unavailable|not available)))"
    rf"|^(Error: )?({_EXCEPTION})"
)
_FAILED_RESULT = re.compile(
    rf"\s*(?:{_EXCEPTION}|(?i:(tool )?(error|exception|failed|failure)\b(?!s| (rate|count|budget|log))"
    r"""|\{\s*["']error["']\s*:\s*(?!\s|null|none|false|""|'')"""
    r"""|\{\s*["'](ok|success)["']\s*:\s*false|\{\s*["']status["']\s*:\s*["']error))"""
)
_UNDONE = r"fail(?:ed|ure)?|error(?:ed)?|declined|denied|rejected|refused|unsuccessful|timed?.?out"
_MAY_REPORT_FAILURE = re.compile(
    rf"""["'](?:{_UNDONE})|(?:ok|success|succeeded)["']\s*:\s*false|["']:\s*[45]\d\d\b""", re.I
)
_NOT_DONE = re.compile(
    rf"\W*(?:(?:[\w#-]+ ){{0,3}}(?:was |has been )?(?<!not )(?<!no )(?<!\d )(?P<word>{_UNDONE}|not found|not allowed)"
    r"(?=\s*[:.,!(]|\s*$| (?:because|by|with|due)\b)"
    r"|(?:sorry, )?(?:i |we )?(?:could not|couldn't|cannot|can't|unable to)\b)",
    re.IGNORECASE,
)
# The wrappers that open models are trained to put around a call. A server's tool parser should have taken them out.
_CALL_MARKUP = re.compile(
    r"<(\w+:)?(tool_calls?|function_calls?|tool_use|toolcall)>|<function[= ]|<(\w+:)?invoke name="
    r"|\[TOOL_(CALLS|REQUEST)\]"
    r"|<\|(python_tag|tool_call\w*)\|?>|<\uff5ctool\u2581call|\bto=functions\.\w|^Action: *\S+\s+Action Input:",
    re.MULTILINE,
)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_LAST_FENCE = re.compile(r"```(\w*)\s*((?:(?!```).)*)```\s*\Z", re.DOTALL)
_CALLED = re.compile(
    r"""["']?(?:name|tool|tool_name|action)["']?\s*[:=]\s*["']([\w.-]+)|function=([\w.-]+)|functions\.([\w-]+)"""
    r"|Action: *([\w.-]+)|\[TOOL_CALLS\]([\w-]+)|([\w-]+)\(\w+="
)
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "tool_input", "action_input", "input"}
_CALL_KEYS = {"name", "tool", "tool_name", "action", "type", "id", *_ARGUMENT_KEYS}
_REFUSING = ("reject", "declin", "den", "refus", "fail")  # what a tool may be there to do
_SHORT = 1500
_SCANNED = 20_000


def is_from_model(reply: Value) -> bool:
    """Tells whether a reply bears the marks of a chat model. One that code put together has none."""
    return "response_metadata" in reply or "usage_metadata" in reply or str(reply["id"]).startswith(("run-", "lc_run"))


def is_step_limit(reply: Value) -> bool:
    text = text_of(reply).strip()
    return bool(_STEP_LIMIT.match(text) or (_is_made_up(reply, text) and _OWN_STEP_LIMIT.search(text[:300])))


def is_error(reply: Value) -> bool:
    """Tells whether code has stored an error as a reply. A model that talks about an error does not count."""
    text = text_of(reply).strip()
    return bool(_RETRIES_FAILED.match(text) or (_is_made_up(reply, text) and _ERROR.search(text[:200])))


def _is_made_up(reply: Value, text: str) -> bool:
    return not is_from_model(reply) and (len(text) < _SHORT or text.startswith(("Traceback", "Error")))


def is_no_summary(text: str) -> bool:
    """Tells whether the text is an error or a placeholder, where a summary was expected."""
    return bool(_NO_SUMMARY.match(text.strip()[:300]))


def has_failed(result: Value) -> bool:
    """Tells whether a tool's result is an error. Many tools return one as plain text."""
    if result.get("status") == "error" or _FAILED_RESULT.match((text := text_of(result))[:200]):
        return True
    # A record with an id may be of a job or a payment that failed, and that the tool has read very well.
    fields = _report_in(text)
    return bool(_failure_in(fields)) and not any(key == "id" or key.endswith("_id") for key in fields)


def is_not_done(result: Value, tool: str) -> bool:
    """Tells whether a tool that changes something says that it did not. For `reject_claim`, "rejected" is done."""
    found = _NOT_DONE.match((text := text_of(result))[:200])
    word = _failure_in(_report_in(text)) or (found and (found["word"] or "unable"))
    asked_for = tuple(stem for stem in _REFUSING if re.search(f"(?<![a-z]){stem}", tool.lower()))
    return bool(word) and not str(word).lower().startswith(asked_for)


def _report_in(text: str) -> dict[str, Value]:
    """Returns the fields of a result that is one object, in JSON or as Python prints it, and may tell of a failure."""
    if len(text) < _SCANNED and text.lstrip().startswith("{") and _MAY_REPORT_FAILURE.search(text):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if type(found := parse(text.strip())) is dict:
                    return {re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower(): part for key, part in found.items()}
    return {}


def _failure_in(fields: dict[str, Value]) -> str:
    """Returns the word with which an object's own fields tell of a failure, or ""."""
    flags = [fields.get(key) for key in ("ok", "success", "succeeded")]
    states = [fields.get(key) for key in ("status", "state", "result", "outcome", "status_code", "http_status")]
    if any(flag is True for flag in flags) or any(state in ("ok", "success", "succeeded") for state in states):
        return ""
    errors = (fields.get(key) for key in ("error", "errors", "error_message", "error_code"))
    if (
        any(flag is False for flag in flags)
        or any(type(state) is int and 400 <= state < 600 for state in states)
        or any(error and str(error).lower() not in ("none", "null", "0") for error in errors)
    ):
        return "error"
    return next((state for state in states if type(state) is str and re.fullmatch(_UNDONE, state, re.I)), "")


def is_blank(reply: Value) -> bool:
    """Tells whether a reply has nothing for the user and no call. Thinking is not for the user."""
    content, extras = reply["content"], fields_of(reply.get("additional_kwargs")) or {}
    if "tool_calls" in reply or "invalid_tool_calls" in reply:
        return False
    if any(extras.get(key) for key in ("audio", "function_call", "parsed", "tool_calls", "tool_outputs", "images")):
        return False
    blocks = [fields_of(block) for block in content] if type(content) is list else []
    if any(block and not re.search("text|think|reason", str(block.get("type", "text"))) for block in blocks):
        return False
    if type(content) not in (str, list) and content is not None:
        return False
    text = text_of(reply).strip()
    return not text or (text.startswith("<think") and not re.split(r"</think(?:ing)?>|\Z", text, maxsplit=1)[1].strip())


def has_thinking(reply: Value) -> bool:
    extras = fields_of(reply.get("additional_kwargs")) or {}
    return bool(re.search("think|reason", str(reply["content"]))) or any("reasoning" in str(key) for key in extras)


def written_call(text: str, *, in_code: bool) -> str | None:
    """Returns the tool that the text calls, "" if its name cannot be told, or None if the text is no call.

    A call in a code block, or as bare JSON, may be an example that was asked for. It counts only with `in_code`.
    """
    text = text.strip()[-_SCANNED:]
    if found := _CALL_MARKUP.search(prose := _CODE.sub("", text) if "`" in text else text):
        return _name_in(prose[found.start() :])
    if not in_code or not text.endswith(("```", "}", "]")):
        return None
    fence = _LAST_FENCE.search(text)
    body = fence[2] if fence else text[max(0, min(filter(lambda at: at >= 0, map(text.find, "[{")), default=0)) :]
    is_call = (fence and fence[1] in ("tool_code", "tool_call")) or _CALL_MARKUP.match(body) or _is_call_in_json(body)
    return _name_in(body) if is_call else None


def _name_in(text: str) -> str:
    found = _CALLED.search(text[:1000])
    return next(filter(None, found.groups())) if found else ""


def _is_call_in_json(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    for wrapper in ("tool_calls", "tool_call", "function_call", "function"):
        value = value.get(wrapper, value) if type(value) is dict else value
        value = value[0] if type(value) is list and value else value
    if type(value) is not dict or not value.keys() <= _CALL_KEYS:
        return False
    return bool(value.keys() & _ARGUMENT_KEYS) and bool(_name_in(text)) and "Final Answer" not in text[:100]
