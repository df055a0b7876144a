"""A lane's prompt, which is rendered once."""

import inspect
from functools import lru_cache

from olane import Capability, CapabilityType, ErrorCode, OlaneError
from olane.kit import CAPABILITIES, Draft, LaneCall, Runner, Schema, Tool
from olane.plugins.capabilities._effects import effects_left_behind
from olane.plugins.capabilities._history import history_of
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._names import legal_names
from olane.plugins.capabilities._own_tools import (
    FINAL_ANSWER,
    READ_RESULT,
    USE,
    ReadResult,
    Use,
    answer_schema,
)
from olane.records import Prompt, Setup, ToolSpec

_EFFECTS_LISTED = 100
_spec = lru_cache(maxsize=1024)(ToolSpec)  # so that lanes share them


async def first_prompt(call: LaneCall) -> Prompt:
    runner = call.runner
    start = runner.state.start
    prompts = prompts_of(runner)
    acts = CapabilityType.EXECUTE in runner.capabilities
    draft = Draft(dict(runner.reach.catalog.for_models) if acts else {})
    # A conversation keeps its tools, so that its prefix stays in the provider's cache.
    listed_before = await _listed_before(runner) if runner.state.previous else set()
    offered = {}
    for name, capability in runner.capabilities.items() if acts else ():
        is_needed = await capability.prepare(call, draft)
        if capability.description and (is_needed or _stays(capability, listed_before)):
            offered[CAPABILITIES, name] = capability.tool
    listed = draft.tools
    if not draft.list_all:
        at_hand = draft.at_hand | listed_before
        listed = {key: tool for key, tool in listed.items() if key in at_hand}
    tools = await _specs(runner, listed | offered, draft.list_all, acts)
    addresses = dict.fromkeys([*(address for address, _ in listed), start.node])
    nodes = map(runner.router.registry.get, addresses)
    given = {"intent": start.intent, "context": start.context, "chat_history": start.chat_history}
    own_words = filter(None, (await _instructions(call), start.extra_instructions))
    general = await prompts.for_type("evaluate", node=start.node, **given)
    system = await prompts.message(
        "system",
        instructions="\n\n".join([general, *draft.instructions]),
        nodes=[(node.address, node.description) for node in nodes if node and node.description],
        answer_tool=runner.output and FINAL_ANSWER,
        extra_instructions="\n\n".join(own_words),
    )
    setup = Setup(runner.state.model, system, tools)
    if start.fork_of and (effects := await effects_left_behind(runner)):
        told = await prompts.message("later_effects", calls=effects[-_EFFECTS_LISTED:])
        draft.notes.append(told)
    else:
        told = ""
    if start.previous_position:
        return Prompt(setup, told)
    if start.handoff:
        return Prompt(setup, "\n\n".join(draft.notes))
    text = await prompts.message("intent", notes=draft.notes, **given)
    return Prompt(setup, text, files=start.files)


async def _listed_before(runner: Runner) -> set[tuple[str, str]]:
    node, setup = (await history_of(runner)).past.tools_of or (None, None)
    if setup is None or node != runner.state.start.node:
        return set()
    return {(spec.address, spec.method) for spec in setup.tools}


def _stays(capability: Capability, listed_before: set[tuple[str, str]]) -> bool:
    """The very work of `configure` takes away the need for it."""
    is_configure = capability.type == CapabilityType.CONFIGURE
    return is_configure and (CAPABILITIES, capability.type) in listed_before


async def _instructions(call: LaneCall) -> str:
    function = call.runner.equipment.instructions
    if function is None:
        return call.runner.state.definition.instructions
    text = function(call)
    if inspect.isawaitable(text):
        text = await text
    if not isinstance(text, str):
        message = f"The function for instructions returned a {type(text).__name__}, not text."
        raise OlaneError(message, ErrorCode.INVALID_RESPONSE)
    return text


async def _specs(
    runner: Runner, listed: dict[tuple[str, str], Tool], complete: bool, acts: bool
) -> tuple[ToolSpec, ...]:
    prompts = prompts_of(runner)
    absent = runner.reach.catalog.absent
    own = {}
    if acts and (absent or not complete):
        own[USE] = Schema.of(Use)
    if listed or own:
        own[READ_RESULT] = Schema.of(ReadResult)
    if runner.output:
        own[FINAL_ANSWER] = answer_schema(runner.output)
    specs = []
    names = legal_names(list(listed), own)
    for name, ((address, method), tool) in zip(names, listed.items(), strict=True):
        description = tool.signature.description
        if address == CAPABILITIES and method in runner.state.start.capabilities:
            description = await prompts.message(f"tools/{method}", description)
        specs.append(_spec(name, description, tool.signature.parameters.text, address, method))
    for name, schema in own.items():
        description = await prompts.message(f"tools/{name}", addresses=absent[:50])
        specs.append(_spec(name, description, schema.text))
    return tuple(specs)
