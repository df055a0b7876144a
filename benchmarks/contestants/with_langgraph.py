"""LangGraph's prebuilt agent. When durable, it saves each step to SQLite before the next."""

import task

# isort: split
import itertools

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Counting(BaseChatModel):
    _llm_type = property(lambda self: "counting")

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, *_, **__):
        raise NotImplementedError

    async def _agenerate(self, messages, *_, **__):
        message = AIMessage(task.ANSWER)
        if arguments := await task.think(messages[-1].content):
            message = AIMessage(
                "", tool_calls=[{"id": f"call_{arguments['a']}", "name": "add", "args": arguments}]
            )
        return ChatResult(generations=[ChatGeneration(message=message)])


async def build():
    saver, threads = None, itertools.count()
    if task.settings.durable:
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver(await aiosqlite.connect(task.DATABASE))
        await saver.setup()
    agent = create_agent(Counting(), [task.add], checkpointer=saver)

    async def run():
        config = {
            "recursion_limit": 2 * task.settings.rounds + 2,
            "configurable": {"thread_id": str(next(threads))},
        }
        state = await agent.ainvoke(
            {"messages": [("user", task.INTENT)]}, config, durability=saver and "sync"
        )
        return state["messages"][-1].content

    return run


task.main(build)
