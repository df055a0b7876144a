"""Lanes that write to sessions, and wait for their replies with no process running."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

from olane import Address, Call, ErrorCode, Host, OlaneError
from olane.kit import logger, redacted_message
from olane.plugins.agents import _framing, _presence
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._posting import LANE
from olane.plugins.agents._reports import Mail, Receipt

_POLL_SECONDS = 0.25


def inbox_of_node(broker: Broker, address: str) -> str:
    """The address of the inbox through which a node's lanes speak."""
    path = Address(address).path
    safe = re.sub(r"[^\w.-]+", "-", path)[:48]
    name = safe if safe == path.lower() else f"{safe}-{_presence.digest(path)[:6]}"
    return broker.mailbox(f"lane.{name}", kind=LANE).address


class LaneMail:
    """The open questions are kept in the host's store, so any host on it can pass a reply on."""

    def __init__(self, host: Host, broker: Broker, scope: str) -> None:
        self._host, self._broker, self._scope = host, broker, scope
        self._watching: asyncio.Task[None] | None = None
        self._asked = asyncio.Event()

    async def send(self, to: str, text: str, call: Call, **metadata: Any) -> Receipt:
        def send() -> Receipt:
            id, recipient = call.idempotency_key, to
            with suppress(OlaneError):  # by the time of a repeat, a name may stand for another
                recipient = self._broker.message(id).message.to
            sender = inbox_of_node(self._broker, call.caller)
            lane = {"lane": call.lane.id} if call.lane else {}
            return self._broker.send(sender, recipient, text, id=id, metadata=metadata | lane)

        return await asyncio.to_thread(send)

    async def ask(self, to: str, question: str, call: Call) -> str:
        if not call.lane:
            message = "ask() waits in a lane. Outside one, use Broker.send and Broker.take_answer."
            raise OlaneError(message, ErrorCode.INVALID_STATE)
        try:  # after the wait, when its recipient may be gone
            asked = await asyncio.to_thread(self._broker.message, call.idempotency_key)
        except OlaneError:
            asked = (await self.send(to, question, call, awaitsReply=True)).mail
        await self._host.store.put(self._scope, asked.id, json.dumps(call.lane.id))
        self._watch()
        answer = await call.ask(f"{_label(asked.id)} to {to}: {question}")
        await self._host.store.put(self._scope, asked.id, None)
        await asyncio.to_thread(self._broker.take_answer, asked.id)
        return answer

    async def take_up(self) -> None:
        """Pass on the replies that came while no host ran, and watch for the rest."""
        for message_id in await self._host.store.keys(self._scope, ""):
            info = await self._host.store.info(await self._lane_of(message_id))
            if not info or info.status.ended:
                await self._host.store.put(self._scope, message_id, None)
        await self._pass_on_replies()
        self._watch()

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
            self._watching = None

    def _watch(self) -> None:
        self._asked.set()
        self._watching = self._watching or asyncio.create_task(self._keep_watching())

    async def _keep_watching(self) -> None:
        while await self._asked.wait():
            self._asked.clear()
            try:
                while await self._pass_on_replies():  # noqa: ASYNC110  (other processes write them)
                    await asyncio.sleep(_POLL_SECONDS)
            except OlaneError as error:  # the next sweep tries again
                logger.warning("Replies could not be passed to lanes: %s", redacted_message(error))

    async def _pass_on_replies(self) -> bool:
        """Whether any question was open."""
        asked = await self._host.store.keys(self._scope, "")
        replies = await asyncio.to_thread(lambda: [self._broker.answer_to(id) for id in asked])
        for message_id, reply in zip(asked, replies, strict=True):
            if reply and await self._answer(message_id, reply):
                await self._host.store.put(self._scope, message_id, None)
        return bool(asked)

    async def _answer(self, message_id: str, reply: Mail) -> bool:
        """False if the lane has not begun to wait yet."""
        try:
            lane = await self._host.lanes.load(await self._lane_of(message_id))
            for owner, wait in await lane.open_waits():
                if wait.kind == "answer" and wait.question.startswith(_label(message_id)):
                    text = _framing.render("answer", name=reply.sender_name, text=reply.text)
                    await owner.answer(text, wait.id, by=reply.message.sender)
                    return True
        except OlaneError as error:
            if error.code is ErrorCode.NOT_FOUND:
                return True  # it was deleted
            if error.code is ErrorCode.INVALID_STATE:
                return False  # a person answered first, or this host is closing
            raise
        return lane.status.ended

    async def _lane_of(self, message_id: str) -> str:
        return str(json.loads(await self._host.store.get(self._scope, message_id) or '""'))


def _label(message_id: str) -> str:
    return f"Message {message_id}"
