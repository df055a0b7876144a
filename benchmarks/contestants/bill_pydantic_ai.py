"""pydantic-ai, with its `cache` setting and its capability `BatchModelRequests`."""

import asyncio
from datetime import timedelta

import shop
from pydantic_ai import Agent
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


def make_agent(url, settings):
    capabilities = []
    if settings.pop("batch", False):
        second = timedelta(seconds=1)
        capabilities.append(BatchModelRequests(max_wait=5 * second, poll_interval=second))
    return Agent(
        AnthropicModel(shop.MODEL, provider=AnthropicProvider(api_key=shop.KEY, base_url=url)),
        instructions=shop.INSTRUCTIONS,
        tools=[shop.look_up, shop.refund],
        model_settings=settings,
        capabilities=capabilities,
    )


async def chat(url, settings):
    agent = make_agent(url, settings)
    history = []
    answers = []
    for words in shop.CHAT:
        result = await agent.run(words, message_history=history)
        history = result.all_messages()
        answers.append(result.output)
    return answers


async def back_office(url, settings, tickets):
    is_batched = settings.get("batch")
    agent = make_agent(url, settings)
    if is_batched:
        results = await asyncio.gather(*map(agent.run, tickets))
    else:
        results = await shop.some_at_a_time(agent.run, tickets)
    return [result.output for result in results]


shop.main(chat, back_office)
