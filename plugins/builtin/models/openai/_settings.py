"""A model's settings, in the words of the API that it speaks. Mistakes are found before a lane."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from olane import ErrorCode, OlaneError
from olane.kit import did_you_mean
from olane.plugins.models._shared import check_settings

_OF_BOTH = {
    *("metadata", "moderation", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "safety_identifier", "service_tier", "store", "stream_options"),
    *("temperature", "tool_choice", "top_logprobs", "top_p", "user"),
}
_OF_RESPONSES = {
    *("access_programs", "image", "include", "max_output_tokens", "max_tool_calls", "prompt"),
    *("reasoning", "storage_routing", "text", "truncation"),
}
_ONLY_OF_CHAT = {
    *("audio", "frequency_penalty", "logit_bias", "logprobs", "modalities", "n", "prediction"),
    *("presence_penalty", "response_format", "seed", "stop", "web_search_options"),
}
_RENAMED_IN_RESPONSES = {"max_completion_tokens", "max_tokens", "reasoning_effort", "verbosity"}
_OF_THE_CLIENT = {
    "extra_headers",
    "extra_query",
    "max_retries",
    "organization",
    "project",
    "timeout",
}
_SET_BY_THE_LANE = {
    *("background", "background_options", "context_management", "conversation", "function_call"),
    *("functions", "input", "instructions", "previous_response_id"),
}
# The application would have to run these, or their effects would bypass the journal.
_NOT_HOSTED = {
    *("apply_patch", "computer", "computer_use_preview", "custom", "function", "image_generation"),
    *("local_shell", "mcp", "namespace", "programmatic_tool_calling", "shell", "tool_search"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "max_output_tokens": (16, 10_000_000)}
_REASONS_BY_DEFAULT = re.compile(r"o\d|gpt-5(-mini|-nano)?(-\d|$)|gpt-5\.[5-9]|gpt-[6-9]")
_ALWAYS_REASONS = re.compile(r"o\d|gpt-5(-mini|-nano)?(-\d|$)|gpt-6-astra")
_NEVER_REASONS = re.compile(r"gpt-[34]")
_NO_TOOLS_IN_CHAT_WHILE_REASONING = re.compile(r"gpt-5\.[6-9]|gpt-[6-9]")


def need_chat(settings: Mapping[str, Any]) -> bool:
    return not _ONLY_OF_CHAT.isdisjoint(settings)


def settings_for_chat(model: str, given: Mapping[str, Any], *, is_openai: bool) -> dict[str, Any]:
    settings, unchecked = _split(given)
    if is_openai:
        _check_names(settings, _OF_BOTH | _ONLY_OF_CHAT | _RENAMED_IN_RESPONSES)
        effort = settings.get("reasoning_effort")
        _check_values(model, settings, effort)
        if _NO_TOOLS_IN_CHAT_WHILE_REASONING.match(model) and effort != "none":
            raise _refused(
                f"Only Chat Completions has {min(_ONLY_OF_CHAT & settings.keys())!r}, and there "
                f"{model} takes no tools while it reasons. Leave that setting out."
            )
        if "max_tokens" in settings:
            settings["max_completion_tokens"] = settings.pop("max_tokens")
    return {**settings, **unchecked, "model": model}


def settings_for_responses(
    model: str, given: Mapping[str, Any], *, is_openai: bool
) -> dict[str, Any]:
    settings, unchecked = _split(given)
    _rename_for_responses(settings)
    if is_openai:
        _check_names(settings, _OF_BOTH | _OF_RESPONSES | _RENAMED_IN_RESPONSES)
        _check_values(model, settings, _object(settings, "reasoning").get("effort"))
    if not isinstance(include := (settings | unchecked).get("include") or [], list | tuple):
        raise _refused(f"'include' must be a list, got {include!r:.80}.")
    return {**settings, **unchecked, "model": model}


def check_hosted_tools(tools: Sequence[Mapping[str, Any]]) -> None:
    for tool in tools if isinstance(tools, list | tuple) else [None]:
        if not (isinstance(tool, Mapping) and isinstance(tool.get("type"), str)):
            example = '[{"type": "web_search"}]'
            raise _refused(f"'hosted_tools' must be a list such as {example}, got {tools!r:.80}.")
        if tool["type"] in _NOT_HOSTED:
            raise _refused(
                f"A lane cannot record what a tool of the type {tool['type']!r} does. "
                "Give the node a tool, or an MCP server, of its own."
            )
    _check_json("hosted_tools", tools)


def _split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are checked against the API's own, and those in `extra_body`."""
    settings = dict(given)
    unchecked = _object(settings, "extra_body")
    settings.pop("extra_body", None)
    everything = settings | unchecked
    check_settings(everything, "AsyncOpenAI")
    for name, value in everything.items():
        if name in _OF_THE_CLIENT:
            raise TypeError(f"{name} is not a setting. It goes in client=AsyncOpenAI(...).")
        if name in _SET_BY_THE_LANE or (name == "stream" and not value):
            raise TypeError(f"{name} is not a setting. The lane decides it.")
        _check_json(name, value)
    if everything.get("truncation") == "auto":
        raise _refused("truncation='auto' would drop a lane's intent. A long lane is summarized.")
    settings.pop("stream", None)
    return settings, unchecked


def _rename_for_responses(settings: dict[str, Any]) -> None:
    for name in ("max_tokens", "max_completion_tokens"):
        if name in settings:
            settings["max_output_tokens"] = settings.pop(name)
    if "reasoning_effort" in settings:
        effort = settings.pop("reasoning_effort")
        settings["reasoning"] = _object(settings, "reasoning") | {"effort": effort}
    if "verbosity" in settings:
        settings["text"] = _object(settings, "text") | {"verbosity": settings.pop("verbosity")}
    if "include_usage" in _object(settings, "stream_options"):
        del settings["stream_options"]
    choice = settings.get("tool_choice")
    if isinstance(choice, dict) and "function" in choice:
        settings["tool_choice"] = {"type": "function", **_object(choice, "function")}


def _check_names(settings: Mapping[str, Any], known: set[str]) -> None:
    if name := min(settings.keys() - known, default=None):
        raise TypeError(
            f"This API of OpenAI's has no setting {name!r}.{did_you_mean(name, sorted(known))} "
            "One that is newer than Olane goes in extra_body={...}."
        )


def _check_values(model: str, settings: Mapping[str, Any], effort: Any) -> None:
    for name, (least, most) in _RANGES.items():
        value = settings.get(name)
        if value is not None and not (type(value) in (int, float) and least <= value <= most):
            raise _refused(f"{name!r} must be from {least} to {most:,}, got {value!r:.80}.")
    if effort is not None and effort not in _EFFORTS:
        raise _refused(f"The reasoning effort is one of {', '.join(_EFFORTS)}, got {effort!r:.80}.")
    if effort and _NEVER_REASONS.match(model):
        raise _refused(f"{model} does not reason, so it takes no reasoning effort.")
    if effort == "none" and _ALWAYS_REASONS.match(model):
        raise _refused(f"{model} always reasons, so its reasoning effort cannot be 'none'.")
    reasons = effort != "none" if effort else _REASONS_BY_DEFAULT.match(model)
    for name in ("temperature", "top_p"):
        if reasons and settings.get(name) not in (None, 1):
            raise _refused(f"{model} takes no {name!r} while it reasons. Leave it out.")


def _object(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = settings.get(name) or {}
    if not isinstance(value, Mapping):
        raise _refused(f"{name!r} must be an object, got {value!r:.80}.")
    return dict(value)


def _check_json(name: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise _refused(f"{name!r} must be JSON data: {error}.") from None


def _refused(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)
