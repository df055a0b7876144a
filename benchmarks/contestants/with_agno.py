"""agno at its fastest: one shared agent, no database, no telemetry."""

import task

# isort: split
import itertools
import json

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse


class Counting(Model):
    async def ainvoke(self, messages, **_):
        arguments = await task.think(messages[-1].content)
        if arguments is None:
            return ModelResponse(role="assistant", content=task.ANSWER)
        call = {"id": f"call_{arguments['a']}", "type": "function"}
        call["function"] = {"name": "add", "arguments": json.dumps(arguments)}
        return ModelResponse(role="assistant", tool_calls=[call])

    # Abstract in the base class, and not reached by this task.
    invoke = invoke_stream = ainvoke_stream = None
    _parse_provider_response = _parse_provider_response_delta = None


async def build():
    model = Counting(id="counting")
    if task.settings.url:
        from agno.models.anthropic import Claude

        model = Claude(id=task.MODEL, api_key="none", client_params={"base_url": task.settings.url})
    agent, sessions = Agent(model=model, tools=[task.add], telemetry=False), itertools.count()

    async def run():
        return (await agent.arun(task.INTENT, session_id=str(next(sessions)))).content

    return run


task.main(build)
