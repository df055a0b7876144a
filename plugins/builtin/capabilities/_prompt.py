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
    start, prompts = runner.state.start, runner.prompts
    tools = await _tools(runner)
    used = map(runner.router.registry.get, dict.fromkeys(spec.address for spec in tools))
    given = {"intent": start.intent, "context": start.context, "chat_history": start.chat_history}
    system = await prompts.message(
        "system",
        instructions=await prompts.for_type("evaluate", node=start.node, **given),
        nodes=[(node.address, node.description) for node in used if node and node.description],
        answer_tool=runner.output and FINAL_ANSWER,
        extra_instructions=start.extra_instructions,
    )
    return Prompt(Setup(start.model, system, tools), await prompts.message("intent", **given))


async def _tools(runner: Runner) -> tuple[ToolSpec, ...]:
    node_at, own = runner.router.registry.get, {}
    acts = CapabilityType.EXECUTE in runner.capabilities
    found = list(runner.tools()) if acts else []
    absent = [
        entry
        for entry in runner.state.start.reach
        if not (node_at(entry) or node_at(entry.rpartition("/")[0]))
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
