"""A model's settings. One that the API would refuse is refused before any lane starts."""

import json
import re
from collections.abc import Mapping
from typing import Any

from olane import ErrorCode, OlaneError
from olane.kit import did_you_mean
from olane.plugins.models._shared import check_settings
from olane.plugins.models.anthropic._family import family_of
from olane.plugins.models.anthropic._platforms import Platform

HEADERS = {
    "betas": "anthropic-beta",
    "user_profile_id": "anthropic-user-profile-id",
    "workspace_id": "anthropic-workspace-id",
}
_TYPES: dict[str, type | tuple[type, ...]] = {
    "betas": (list, tuple),
    "cache_control": dict,
    "container": (str, dict),
    "diagnostics": dict,
    "hosted_tools": (list, tuple),
    "inference_geo": str,
    "max_tokens": int,
    "metadata": dict,
    "output_config": dict,
    "service_tier": str,
    "speed": str,
    "stop_sequences": (list, tuple),
    "thinking": dict,
    "tool_choice": dict,
    "user_profile_id": str,
    "workspace_id": str,
}
_CHOICES = {
    "cache_control.type": ("ephemeral",),
    "cache_control.ttl": ("5m", "1h"),
    "output_config.effort": ("low", "medium", "high", "xhigh", "max"),
    "service_tier": ("auto", "standard_only"),
    "speed": ("standard", "fast"),
    "thinking.type": ("adaptive", "between_tools", "disabled", "enabled"),
    # A lane whose model had to call a tool in each turn would never end.
    "tool_choice.type": ("auto", "none"),
}
_SAMPLING = "The API no longer takes it. Use output_config.effort, or the instructions."
_OF_THE_CLIENT = "It is an option of the SDK's client: client=AsyncAnthropic(...)."
_NEVER = {
    **dict.fromkeys(("temperature", "top_k", "top_p"), _SAMPLING),
    **dict.fromkeys(("extra_headers", "extra_query", "max_retries", "timeout"), _OF_THE_CLIENT),
    "extra_body": "Give each of its fields as a setting.",
    "mcp_servers": "Its calls would bypass the journal. Start the server as a node, or use --mcp.",
    "stream": "Replies are always streamed.",
    "thread": "The lane keeps the conversation.",
}
_HEADER_VALUE = re.compile(r"[\w.:-]+", re.ASCII)
_HOSTED_TYPE = re.compile(r"([a-z_]+)_\d{8}")


def checked_settings(model: str, given: Mapping[str, Any], platform: Platform) -> dict[str, Any]:
    check_settings(given, "AsyncAnthropic")
    # None means "not given", but for `cache_control`, where it turns caching off.
    named = {name: v for name, v in given.items() if v is not None or name == "cache_control"}
    settings = {"model": model, "max_tokens": 32_000, **named}
    for name, value in named.items():
        _check_name(name, has_betas=bool(named.get("betas")))
        _check_type(name, value)
    if settings.get("cache_control") is not None:
        settings["cache_control"] = {"type": "ephemeral", **settings["cache_control"]}
    _check_choices(settings)
    _check_headers(settings)
    _check_tokens_and_thinking(settings)
    if "hosted_tools" in settings:
        settings["hosted_tools"] = _hosted_tools(settings["hosted_tools"], platform)
    return settings


def _check_name(name: str, *, has_betas: bool) -> None:
    if name in _NEVER:
        raise _refused(f"{name} is not a setting. {_NEVER[name]}")
    if name in _TYPES or has_betas:  # a beta may bring any field
        return
    from anthropic.types import message_create_params

    # The installed SDK may be newer than the table above.
    if name not in message_create_params.MessageCreateParamsBase.__annotations__:
        raise _refused(
            f"{name!r:.80} is not a setting of Claude.{did_you_mean(name, _TYPES)} "
            "A beta's setting needs betas=[...] too."
        )


def _check_type(name: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise _refused(f"{name} must be JSON data, got {value!r:.80}.") from None
    wanted = _TYPES.get(name)
    if wanted and value is not None and (isinstance(value, bool) or not isinstance(value, wanted)):
        kind = wanted[0] if isinstance(wanted, tuple) else wanted
        raise _refused(f"{name} must be of type {kind.__name__}, got {value!r:.80}.")
    if name == "stop_sequences" and not all(isinstance(s, str) and s.strip() for s in value):
        raise _refused(f"stop_sequences must be texts that are not blank, got {value!r:.80}.")


def _check_choices(settings: Mapping[str, Any]) -> None:
    for path, choices in _CHOICES.items():
        name, _, field = path.partition(".")
        if settings.get(name) is None:
            continue
        value = settings[name].get(field) if field else settings[name]
        if value not in choices and (value is not None or field == "type"):
            raise _refused(f"{path} must be one of {', '.join(choices)}, got {value!r:.80}.")


def _check_headers(settings: Mapping[str, Any]) -> None:
    for name in HEADERS.keys() & settings.keys():
        for value in settings[name] if name == "betas" else [settings[name]]:
            if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
                raise _refused(f"{name} goes in a header, which cannot have {value!r:.80}.")


def _check_tokens_and_thinking(settings: Mapping[str, Any]) -> None:
    model = settings["model"]
    family = family_of(model)
    max_tokens = settings["max_tokens"]
    if max_tokens < 1:
        raise _refused(f"max_tokens must be 1 or more, got {max_tokens}.")
    most = family.most_output_tokens
    if most and max_tokens > most and not settings.get("betas"):
        raise _refused(f"max_tokens can be up to {most:,} for {model}, got {max_tokens:,}.")
    thinking = settings.get("thinking", {})
    if thinking.get("type") in family.refused_thinking:
        raise _refused(f"{model} does not take thinking.type {thinking['type']!r}.")
    budget = thinking.get("budget_tokens")
    if thinking.get("type") != "enabled":
        if budget is not None:
            raise _refused("thinking.budget_tokens goes only with the type 'enabled'.")
    elif type(budget) is not int or budget < 1024:
        raise _refused(f"thinking.budget_tokens must be 1,024 or more, got {budget!r:.80}.")
    elif budget >= max_tokens and not settings.get("betas"):
        raise _refused(f"thinking.budget_tokens must be less than max_tokens, {max_tokens:,}.")


def _hosted_tools(given: Any, platform: Platform) -> list[dict[str, Any]]:
    tools: dict[str, dict[str, Any]] = {}
    for tool in given:
        found = isinstance(tool, dict) and _HOSTED_TYPE.fullmatch(str(tool.get("type")))
        if not found:
            example = '[{"type": "web_search_20250305"}]'
            raise _refused(f"hosted_tools must be a list such as {example}, got {given!r:.80}.")
        name = found[1]
        if name not in platform.hosted_tools:
            raise _refused(
                f"{platform.title} does not run {name} for a lane. "
                f"Its hosted tools are: {', '.join(platform.hosted_tools) or 'none'}."
            )
        if tool.get("name", name) != name or name in tools:
            raise _refused(f"hosted_tools can have one {name}, under that name.")
        if tool.get("allowed_domains") and tool.get("blocked_domains"):
            raise _refused(f"{name} takes allowed_domains or blocked_domains, not both.")
        tools[name] = {**tool, "name": name}
    return list(tools.values())


def _refused(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
