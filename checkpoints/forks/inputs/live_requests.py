"""Decides which requests may go to a live model: only those that are known to change nothing at the provider."""

import re

from agentdebug.runner.protocol.rows import JsonObject

_SHARED = "model temperature top_p stream tools tool_choice service_tier metadata"
_OPENAI = (
    f"{_SHARED} store user safety_identifier stream_options parallel_tool_calls top_logprobs"
    " prompt_cache_key prompt_cache_retention prompt_cache_options"
)
FIELDS = {
    "/chat/completions": (
        f"{_OPENAI} messages max_tokens max_completion_tokens n stop seed presence_penalty frequency_penalty logit_bias"
        " logprobs response_format reasoning_effort verbosity functions function_call modalities audio prediction"
        # Servers that speak this protocol add their own ways to sample.
        " top_k min_p repetition_penalty chat_template_kwargs enable_thinking thinking reasoning reasoning_format"
    ).split(),
    "/responses": (
        f"{_OPENAI} input instructions max_output_tokens text reasoning include truncation previous_response_id"
    ).split(),
    "/messages": (
        f"{_SHARED} messages system max_tokens top_k stop_sequences thinking output_config output_format"
        " context_management cache_control inference_geo speed"
    ).split(),
    "/embeddings": ["model", "input", "encoding_format", "dimensions", "user"],
}
# The tools that the client runs. In a fork, nothing does.
_CLIENT_TOOL = re.compile(
    r"function|custom|local_shell|apply_patch|computer|computer_use_preview|(bash|text_editor|computer|memory)_\d+"
)


def objection(route: str, body: JsonObject) -> str:
    """Returns why the request must not be sent, or an empty string."""
    kinds = [str(tool.get("type") or "custom") if type(tool) is dict else "unknown" for tool in body.get("tools") or ()]
    if hosted := [kind for kind in kinds if not _CLIENT_TOOL.fullmatch(kind)]:
        return f"The request offers tools that the provider itself would run ({hosted[0]})"
    if unknown := sorted(
        name for name, value in body.items() if name not in FIELDS[route] and value not in (None, False)
    ):
        return f"The request has `{unknown[0]}`, which may change something at the provider"
    return ""


def unstored(route: str, body: JsonObject) -> JsonObject:
    """Returns a body that the provider will not keep. OpenAI's Responses API keeps one unless it is told not to."""
    if route == "/responses":
        return {**body, "store": False}
    return (
        {name: value for name, value in body.items() if name not in ("store", "metadata")}
        if body.get("store")
        else body
    )
