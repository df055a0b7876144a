"""agno. By default it sends no history, so it is told to send all, as the others do."""

import shop
from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.anthropic import Claude


def make_agent(url, settings, **options):
    model = Claude(id=shop.MODEL, api_key=shop.KEY, client_params={"base_url": url}, **settings)
    tools = [shop.look_up, shop.refund]
    return Agent(
        model=model, instructions=shop.INSTRUCTIONS, tools=tools, telemetry=False, **options
    )


async def chat(url, settings):
    history = {"add_history_to_context": True, "num_history_runs": len(shop.CHAT)}
    agent = make_agent(url, settings, db=InMemoryDb(), **history)
    return [(await agent.arun(words, session_id="chat")).content for words in shop.CHAT]


async def back_office(url, settings, tickets):
    agent = make_agent(url, settings)

    async def run(ticket):
        return (await agent.arun(ticket, session_id=ticket.partition(".")[0])).content

    return await shop.some_at_a_time(run, tickets)


shop.main(chat, back_office)
