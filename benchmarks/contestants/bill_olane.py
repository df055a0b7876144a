"""Olane: the chat is a thread, and each ticket a lane."""

import asyncio

import shop
from anthropic import AsyncAnthropic

from olane import Host, LaneNode
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.anthropic_batch import AnthropicBatchModel


def node(url, settings):
    client = AsyncAnthropic(api_key=shop.KEY, base_url=url)
    if settings.pop("batch", False):
        model = AnthropicBatchModel(shop.MODEL, client=client, poll_seconds=1, **settings)
    else:
        model = AnthropicModel(shop.MODEL, client=client, **settings)
    tools = [shop.look_up, shop.refund]
    return LaneNode("o://shop", tools=tools, instructions=shop.INSTRUCTIONS, model=model)


async def chat(url, settings):
    async with Host(store="memory:") as host:
        agent = await host.start(node(url, settings))
        return [(await agent.run(words, thread="chat")).result for words in shop.CHAT]


async def back_office(url, settings, tickets):
    async with Host(store="memory:") as host:
        agent = await host.start(node(url, settings))
        lanes = [await host.lanes.submit(ticket, agent) for ticket in tickets]
        while not all(lane.status.ended for lane in lanes):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        return [lane.result for lane in lanes]


shop.main(chat, back_office)
