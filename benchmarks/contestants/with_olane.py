"""Olane with every installed plugin and every check. Only its two limits are raised."""

import task

# isort: split
from olane import Call, Host, LaneNode, Model, tool, workflow
from olane.kit import to_json
from olane.records import Reply, ToolCall


class Counting(Model):
    name = "counting"

    async def reply(self, conversation, emit):
        last = conversation.messages[-1]
        if arguments := await task.think(last[0].text if type(last) is tuple else last.text):
            return Reply("", (ToolCall(f"call_{arguments['a']}", "add", to_json(arguments)),))
        return Reply(task.ANSWER)


@workflow
async def count(text: str, call: Call) -> str:
    while arguments := await task.think(text):
        text = await call.tool(task.add, **arguments)
    return task.ANSWER


async def build():
    settings, model = task.settings, Counting()
    if settings.url:
        from anthropic import AsyncAnthropic

        from olane.plugins.models.anthropic import AnthropicModel

        model = AnthropicModel(
            task.MODEL, client=AsyncAnthropic(api_key="none", base_url=settings.url)
        )
    store = settings.store or (f"sqlite:///{task.DATABASE}" if settings.durable else "memory:")
    host = await Host(model=model, store=store, max_lanes=max(100, settings.lanes)).__aenter__()
    add = tool(task.add, idempotent=settings.idempotent)
    tools = [add, count] if settings.workflow else [add]
    node = await host.start(LaneNode("o://counter", tools=tools))

    async def run():
        if settings.workflow:
            return (await host.lanes.run_workflow(node, "count", {"text": task.INTENT})).result
        return (await node.run(task.INTENT, max_cycles=2 * settings.rounds + 1)).result

    return run


task.main(build)
