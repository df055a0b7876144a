"""A session hands an intent to a lane node in another process. The outcome comes back as mail."""

import asyncio
import json
from contextlib import AsyncExitStack

from olane import Call, ErrorCode, Host, OlaneError
from olane.kit import redacted_message
from olane.plugins.agents import _framing, _scripts
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._lane_mail import inbox_of_node
from olane.plugins.agents._reports import Mail

_LONGEST_OUTCOME = 100_000


async def delegate(
    broker: Broker, sender: str, address: str, intent: str
) -> tuple[Mail, asyncio.Task[str]]:
    """The intent as mail, and a task that replies to it and returns the lane's status."""
    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(Host(transport="ipc", store="memory:", adopt=False))
        if "intent" not in (await host.use(address, "handshake"))["tools"]:
            message = f"{address} is not a lane node, so it takes no intent."
            raise OlaneError(message, ErrorCode.INVALID_ACTION)
        node = await asyncio.to_thread(inbox_of_node, broker, address)
        asked = (await asyncio.to_thread(broker.send, sender, node, intent)).mail
        await asyncio.to_thread(broker.mark_shown, node, [asked.id])
        return asked, asyncio.create_task(_run(broker, host, address, asked, stack.pop_all()))


async def _run(broker: Broker, host: Host, address: str, asked: Mail, stack: AsyncExitStack) -> str:
    async with stack:
        call = Call(host.router, asked.message.sender, approved=False)
        try:
            lane = await call.use(address, "intent", {"intent": asked.text})
        except OlaneError as error:
            lane = {"status": "failed"}
            text = _framing.render("outcome", error=redacted_message(error))
        else:
            result = lane["result"]
            result = result if isinstance(result, str) and result.strip() else json.dumps(result)
            rest = len(result) > _LONGEST_OUTCOME
            values = {"lane": lane, "result": result[:_LONGEST_OUTCOME], "rest": rest}
            olane = _scripts.olane_command(broker.home)
            text = _framing.render("outcome", error=None, olane=olane, **values)
        await asyncio.to_thread(broker.reply, asked.message.to, asked.id, text)
    return str(lane["status"])
