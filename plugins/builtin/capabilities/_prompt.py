"""A lane's prompt, which is rendered once."""

from functools import lru_cache

from olane import Call, CapabilityType
from olane.kit import CAPABILITIES, Draft, Runner, Schema, Tool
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

_spec = lru_cache(maxsize=1024)(ToolSpec)  # so that lanes share them


async def first_prompt(call: Call) -> Prompt:
    runner = call.runner
    start, prompts = runner.state.start, runner.prompts
    acts = CapabilityType.EXECUTE in runner.capabilities
    draft, offered = Draft(dict(runner.reach.catalog.for_models) if acts else {}), {}
    for name, capability in runner.capabilities.items() if acts else ():
        if await capability.prepare(call, draft) and capability.description:
            offered[CAPABILITIES, name] = capability.tool
    listed = {
        key: tool for key, tool in draft.tools.items() if draft.list_all or key in draft.at_hand
    }
    tools = await _specs(runner, listed | offered, draft.list_all, acts)
    used = map(
        runner.router.registry.get, dict.fromkeys([*(address for address, _ in listed), start.node])
    )
    given = {"intent": start.intent, "context": start.context, "chat_history": start.chat_history}
    system = await prompts.message(
        "system",
        instructions=await prompts.for_type("evaluate", node=start.node, **given),
        nodes=[(node.address, node.description) for node in used if node and node.description],
        answer_tool=runner.output and FINAL_ANSWER,
        extra_instructions=start.extra_instructions,
    )
    return Prompt(
        Setup(start.model, system, tools),
        await prompts.message("intent", notes=draft.notes, **given),
    )


async def _specs(
    runner: Runner, listed: dict[tuple[str, str], Tool], complete: bool, acts: bool
) -> tuple[ToolSpec, ...]:
    absent, own = runner.reach.catalog.absent, {}
    if acts and (absent or not complete):
        own[USE] = Schema.of(Use)
    if listed or own:
        own[READ_RESULT] = Schema.of(ReadResult)
    if runner.output:
        own[FINAL_ANSWER] = answer_schema(runner.output)
    specs = []
    for name, ((address, method), tool) in zip(
        legal_names(list(listed), own), listed.items(), strict=True
    ):
        description = tool.signature.description
        if address == CAPABILITIES:
            description = await runner.prompts.message(f"tools/{method}", description)
        specs.append(_spec(name, description, tool.signature.parameters.text, address, method))
    for name, shape in own.items():
        specs.append(
            _spec(
                name,
                await runner.prompts.message(f"tools/{name}", addresses=absent[:50]),
                shape.text,
            )
        )
    return tuple(specs)
