"""A lane's prompt, which is rendered once."""

from olane import CapabilityType
from olane.kit import Runner, Shape
from olane.plugins.capabilities._names import legal_names
from olane.plugins.capabilities._own_tools import (
    FINAL_ANSWER,
    READ_RESULT,
    USE,
    ReadResult,
    Use,
    answer_shape,
)
from olane.records import Prompt, Setup, ToolSpec


async def first_prompt(runner: Runner) -> Prompt:
    start, prompts, nodes = runner.state.start, runner.prompts, runner.router.registry.nodes
    tools = await _tools(runner)
    used = dict.fromkeys(spec.address for spec in tools if spec.address in nodes)
    given = {"intent": start.intent, "context": start.context, "chat_history": start.chat_history}
    system = await prompts.message(
        "system",
        instructions=await prompts.for_type("evaluate", node=start.node, **given),
        nodes=[
            (address, nodes[address].description) for address in used if nodes[address].description
        ],
        answer_tool=runner.output and FINAL_ANSWER,
        extra_instructions=start.extra_instructions,
    )
    return Prompt(Setup(start.model, system, tools), await prompts.message("intent", **given))


async def _tools(runner: Runner) -> tuple[ToolSpec, ...]:
    nodes, own = runner.router.registry.nodes, {}
    acts = CapabilityType.EXECUTE in runner.capabilities
    # Sorted, so that the prompt cache does not depend on the order in which nodes started.
    found = sorted(runner.tools(), key=lambda each: each[0]) if acts else []
    absent = [
        entry
        for entry in runner.state.start.reach
        if entry not in nodes and entry.rpartition("/")[0] not in nodes
    ]
    if acts and absent:
        own[USE] = Shape.of(Use)
    if found or own:
        own[READ_RESULT] = Shape.of(ReadResult)
    if runner.output:
        own[FINAL_ANSWER] = answer_shape(runner.output)
    names = legal_names([(address, tool.name) for address, tool in found], own)
    specs = [
        ToolSpec(name, tool.signature.description, tool.signature.shape.text, address, tool.name)
        for name, (address, tool) in zip(names, found, strict=True)
    ]
    for name, shape in own.items():
        specs.append(
            ToolSpec(name, await runner.prompts.message(name, addresses=absent), shape.text)
        )
    return tuple(specs)
