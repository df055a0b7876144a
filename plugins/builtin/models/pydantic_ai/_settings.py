"""Checking settings and hosted tools, and what a lane records of them."""

import sys
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from hashlib import sha256
from typing import Any, TypeAlias, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.models import Model
from pydantic_ai.native_tools import NATIVE_TOOL_TYPES, AbstractNativeTool
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_jsonable_python

from olane.plugins.models._shared import MAY_BE_A_KEY
from olane.plugins.models.pydantic_ai._providers import unwrapped

HostedTool: TypeAlias = AbstractNativeTool | Mapping[str, Any]

_CHANGE_NO_REPLY = {"timeout", "request_timeout", "first_event_timeout", "max_retries"}
# The provider only asks for these, and an agent of pydantic-ai's would have to run them.
_NOT_HOSTED = {"memory", "computer"}


def check_settings(model: Model, settings: Mapping[str, Any]) -> None:
    """pydantic-ai would ignore a misspelt one in silence."""
    known = _setting_names(unwrapped(model))
    for name in settings:
        if name == "max_retries":
            raise TypeError("max_retries is not a setting: the lane retries, and the SDK does not.")
        if name in ("api_key", "base_url"):
            raise TypeError(f"{name} is not a setting. It goes to pydantic-ai's provider object.")
        if name not in known:
            hint = "".join(f" Did you mean {each}?" for each in get_close_matches(name, known, 1))
            raise TypeError(f"{model.model_id} has no setting {name!r}.{hint}")
        _check_value(name, settings[name])


def _check_value(name: str, value: Any) -> None:
    """Only of the settings that all providers share. Their own are typed by their SDKs."""
    hint = get_type_hints(ModelSettings).get(name)
    if hint is None or name in ("timeout", "tool_choice"):  # these may be objects
        return
    try:
        TypeAdapter(hint).validate_python(value, strict=True)
    except ValidationError as error:
        problems = dict.fromkeys(each["msg"] for each in error.errors())
        raise TypeError(f"The setting {name} is not valid. {'. '.join(problems)}.") from None


def _setting_names(model: Model) -> set[str]:
    names = set(ModelSettings.__annotations__)
    for kind in type(model).__mro__:
        for name, value in vars(sys.modules[kind.__module__]).items():
            if name.endswith("ModelSettings"):
                names.update(getattr(value, "__annotations__", ()))
    # It adds those that this one model ignores, as newer Geminis do `temperature`.
    ignored = getattr(model, "_unsupported_settings", lambda: model.unsupported_settings)()
    return names - set(ignored)


def checked_hosted_tools(model: Model, given: Sequence[HostedTool]) -> list[AbstractNativeTool]:
    if not isinstance(given, list | tuple):
        raise TypeError('hosted_tools is a list, such as [{"kind": "web_search"}].')
    tools = list(map(_hosted_tool, given))
    supported = tuple(model.profile.get("supported_native_tools", ()))
    for tool in tools:
        if tool.kind in _NOT_HOSTED or not isinstance(tool, supported):
            raise TypeError(f"{model.model_id} does not host {type(tool).__name__}.")
    return tools


def _hosted_tool(given: HostedTool) -> AbstractNativeTool:
    if isinstance(given, AbstractNativeTool):
        return given
    if isinstance(given, Mapping) and given.get("kind") in NATIVE_TOOL_TYPES:
        return NATIVE_TOOL_TYPES[given["kind"]](**given)
    kinds = ", ".join(sorted(NATIVE_TOOL_TYPES.keys() - _NOT_HOSTED))
    raise TypeError(f'A hosted tool is one like WebSearchTool(), or has a "kind" among: {kinds}.')


def recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in _CHANGE_NO_REPLY}
    data = to_jsonable_python(kept, exclude_none=True, fallback=lambda each: type(each).__name__)
    if headers := _digests(data.pop("extra_headers", {})):
        data["route"] = headers
    for tool in data.get("hosted_tools", ()):
        tool.pop("authorization_token", None)
        tool["headers"] = _digests(tool.get("headers") or {})
    if "hosted_tools" in data:
        # Without what is unset, so that a new field in pydantic-ai changes no identity.
        data["hosted_tools"] = [
            {name: value for name, value in tool.items() if value} for tool in data["hosted_tools"]
        ]
    return dict(data)


def _digests(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name.lower(): sha256(str(value).encode()).hexdigest()[:8]
        for name, value in headers.items()
        if not MAY_BE_A_KEY.search(name)
    }
