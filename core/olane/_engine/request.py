"""The options of one request that a lane's first records hold: files, messages and the like."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, define

from olane._engine import client_tools
from olane._engine.equipment import Equipment
from olane._engine.reach import Reach
from olane._engine.services import Services
from olane._journal.text import one_line
from olane._nodes.arguments import bind
from olane._nodes.node import Node
from olane._nodes.registry import Target
from olane._schema.json import canonical, to_json
from olane._values.chat import checked_messages
from olane._values.errors import ErrorCode, ModelError, OlaneError, did_you_mean, invalid_parameters
from olane._values.fallback import members_of
from olane._values.files import File, FilesAside, as_file
from olane._values.media_types import is_text
from olane._values.model import Model
from olane.records import Json, Messages, Record, Start

OPTIONS = frozenset({"workflow", "params", "files", "chat_history", "client_tools", "handoff"})
_MOST_FILES = 100


@define
class Request:
    """`fields` are those of the lane's `Start`, and `records` follow that."""

    fields: dict[str, Any] = Factory(dict)
    records: list[Record] = Factory(list)
    files: list[File] = Factory(list)


def read_request(
    options: Mapping[str, Any], node: Node, start: Start, equipment: Equipment, services: Services
) -> Request:
    """Raises for anything that could only fail later."""
    request = Request({"handoff": bool(options.get("handoff"))})
    if name := options.get("workflow"):
        request.fields["workflow"] = name
        request.fields["params"] = _params(options, node, equipment, services)
    elif "params" in options:
        raise invalid_parameters("params are a workflow's. Name it with workflow=.")
    if options.get("chat_history") and not isinstance(options["chat_history"], str):
        with FilesAside() as files:
            text = to_json(checked_messages(options["chat_history"]))
        services.router.limits.check_size("The chat_history", text, "input_bytes")
        request.records.append(Messages(text, tuple(file.attachment for file in files.values())))
        request.files += files.values()
    if options.get("files"):
        with FilesAside(request.files):  # one that its history has need only be described
            own = list(dict.fromkeys(map(as_file, options["files"])))
        # After a handoff, a model that cannot take one is told so.
        _check_files(own, None if name or options.get("handoff") else equipment.model)
        request.fields["files"] = tuple(file.attachment for file in own)
        request.files += own
    if options.get("client_tools"):
        tools = Reach(start.reach, start.node, services.router).catalog.for_models
        taken = {*start.capabilities, *(method for _, method in tools)}
        specs = client_tools.checked_specs(options["client_tools"], taken)
        services.router.limits.check_size("client_tools", to_json(specs), "input_bytes")
        request.fields["client_tools"] = specs
    return request


def _params(
    options: Mapping[str, Any], node: Node, equipment: Equipment, services: Services
) -> Json | None:
    name = options["workflow"]
    if options.get("capabilities") and name in equipment.capabilities.by_name:
        return None
    tool = node.olane_tools.get(name)
    if tool is None or not tool.workflow:
        known = [each.name for each in node.olane_tools.values() if each.workflow]
        way = " Mark it with @workflow." if tool else did_you_mean(name, known)
        way = way or f" It has: {', '.join(known[:20]) or 'none'}."
        message = f"{node.address} has no workflow {name!r:.100}.{way}"
        raise OlaneError(message, ErrorCode.NOT_FOUND)
    values = services.router.jsonable_params(name, options.get("params"))
    bind(Target(str(node.address), tool), values)
    text = to_json(values)
    services.router.limits.check_size(f"The params of {name}()", text, "input_bytes")
    return text


def workflow_intent(name: str, params: Any) -> str:
    """What lists show for a workflow's lane."""
    try:
        return one_line(f"{name} {canonical(params).decode()}" if params else f"{name}")
    except (TypeError, ValueError):  # which the check of its params explains
        return f"{name}"


def _check_files(files: list[File], model: Model | None) -> None:
    if len(files) > _MOST_FILES:
        raise invalid_parameters(f"An intent takes up to {_MOST_FILES} files, got {len(files)}.")
    if model is None:
        return
    refusals = [_why_refused(files, each) for each in members_of(model)]
    if all(refusals):
        raise invalid_parameters(" ".join(map(str, refusals)))
    tokens = sum(file.attachment.tokens for file in files)
    if tokens > model.context_tokens:
        raise invalid_parameters(
            f"The files come to about {tokens:,} tokens, and the context window of the model "
            f"{model.name!r} has {model.context_tokens:,}."
        )


def _why_refused(files: list[File], model: Model) -> str | None:
    for file in files:
        try:
            if not is_text(file.media_type):
                model.check_file(file.attachment)
        except ModelError as error:
            what = f"{file.name!r} ({file.media_type})"
            return f"The model {model.name!r} cannot take the file {what}. {error}"
    return None
