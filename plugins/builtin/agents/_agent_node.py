"""`AgentNode`: one session's card, inbox and outbox as a node."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from attrs import evolve

from olane import Address, Call, ErrorCode, Node, OlaneError, tool
from olane.kit import did_you_mean, logger, redacted_message
from olane.plugins.agents import _presence
from olane.plugins.agents._broker import Broker
from olane.plugins.agents._shapes import AgentCard, InboxMessage, MessagePart, Task, TaskState


class AgentResolver:
    """The method that a sub-path of an agent's address stands for."""

    METHODS: ClassVar[Mapping[str, str]] = {
        "card": "get_card",
        "status": "get_status",
        "inbox": "list_inbox",
        "outbox": "list_outbox",
        "send": "send",
        "receive": "receive",
        "drain": "drain_inbox",
    }

    def resolve(self, path: str) -> tuple[str, Mapping[str, Any]]:
        first, _, rest = path.partition("/")
        if first == "inbox" and rest:
            return "read_message", {"id": rest}
        if rest:
            message = f"An agent has nothing at /{path}.{did_you_mean(first, self.METHODS, '/')}"
            raise OlaneError(message, ErrorCode.NOT_FOUND)
        return self.METHODS.get(path, path), {}


class AgentNode(Node):
    """The inbox of one agent session. What its messages say is a peer's words."""

    system_node = True

    def __init__(
        self, card: AgentCard | dict[str, Any], *, home: str | os.PathLike[str] | None = None
    ) -> None:
        card = card if isinstance(card, AgentCard) else AgentCard.from_json(card)
        super().__init__(card.url)
        pid = card.olane.registering_pid or os.getpid()
        self.card = evolve(card, url=self.address, olane=evolve(card.olane, registering_pid=pid))
        self._broker = Broker(home)
        self._beating: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()

    def resolve_path(self, path: str) -> tuple[str, Mapping[str, Any]]:
        return AgentResolver().resolve(path)

    async def on_start(self) -> None:
        await asyncio.to_thread(self._broker.register, self.card)
        self._stopping = asyncio.Event()
        self._beating = asyncio.create_task(self._beat())

    async def on_stop(self) -> None:
        # Not cancelled: a heartbeat still in its thread could register the node again.
        self._stopping.set()
        if self._beating:
            await self._beating
        with self._broker:
            await asyncio.to_thread(self._broker.deregister, self.address)

    async def _beat(self) -> None:
        stopping = asyncio.create_task(self._stopping.wait())
        while not (await asyncio.wait([stopping], timeout=_presence.HEARTBEAT_SECONDS))[0]:
            try:
                if not await asyncio.to_thread(self._broker.heartbeat, self.address):
                    await asyncio.to_thread(self._broker.register, self.card)
            except OlaneError as error:
                logger.warning("%s missed a heartbeat: %s", self.address, redacted_message(error))

    @tool(read_only=True)
    def get_card(self) -> dict[str, Any]:
        """The agent's card."""
        return self.card.as_json()

    @tool(read_only=True)
    def get_status(self) -> dict[str, Any]:
        """Who the agent is, and how full its inbox is."""
        who = self.card.olane
        return {
            "address": self.address,
            "inboxDepth": self._broker.session(self.address).unread,
            "inboxBound": self._broker.limits()["unread"],
            "kind": who.kind,
            "sessionId": who.session_id,
            "registeredAt": who.registered_at,
        }

    @tool(read_only=True)
    def list_inbox(self) -> dict[str, Any]:
        """The unacknowledged messages, oldest first, without their parts."""
        found = [mail.message for mail in self._broker.inbox(self.address)]
        return _counted([_heading(message) | {"from": message.sender} for message in found])

    @tool(read_only=True)
    def list_outbox(self, last: int = 100) -> dict[str, Any]:
        """The last messages that the agent sent, each queued, shown or acknowledged."""
        found = self._broker.outbox(self.address, last=last)
        return _counted(
            [_heading(m.message) | {"to": m.message.to, "state": m.state} for m in found]
        )

    @tool(read_only=True)
    def read_message(self, id: str) -> dict[str, Any]:
        """One message to or from the agent. It stays where it is."""
        try:
            mail = self._broker.message(id, self.address)
        except OlaneError as error:
            if error.code is not ErrorCode.NOT_FOUND:
                raise
            return {"found": False, "message": None}
        return {"found": True, "message": mail.message.as_json()}

    @tool(idempotent=True)
    def send(
        self,
        to: str,
        parts: list[dict[str, Any]],
        call: Call,
        task_id: str | None = None,
        task_state: TaskState | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
    ) -> dict[str, Any]:
        """Send a message from this agent. A part is {"kind": "text", "text": ...}."""
        id = id or call.idempotency_key
        receipt = self._broker.send(
            self.address,
            to,
            [MessagePart.from_json(part) for part in parts],
            id=id,
            correlation_id=correlation_id,
            task=Task(task_id or id, task_state or "submitted") if task_id or task_state else None,
        )
        sent_at = receipt.mail.message.sent_at
        return {"delivered": True, "messageId": id, "sentAt": sent_at, "expect": receipt.expect}

    @tool(idempotent=True)
    def receive(self, message: dict[str, Any], call: Call) -> dict[str, Any]:
        """Put a message (id, from, parts) in this agent's inbox."""
        whole = InboxMessage.from_json({"to": self.address} | message)
        if Address(whole.to) != self.address:
            wrong = f"The message is for {whole.to}, and this is {self.address}."
            raise OlaneError(wrong, ErrorCode.INVALID_PARAMETERS)
        # A model does not get to say whom it speaks for.
        self._broker.deliver(evolve(whole, sender=call.origin.node) if call.origin else whole)
        depth = self._broker.session(self.address).unread
        return {"ok": True, "messageId": whole.id, "inboxDepth": depth}

    @tool
    def drain_inbox(self) -> dict[str, Any]:
        """Acknowledge and return the whole inbox, oldest first. The messages stay in the log."""
        return _counted([mail.message.as_json() for mail in self._broker.drain(self.address)])


def _heading(message: InboxMessage) -> dict[str, Any]:
    return {
        "id": message.id,
        "sentAt": message.sent_at,
        "taskState": message.task and message.task.state,
        "correlationId": message.correlation_id,
    }


def _counted(messages: list[dict[str, Any]]) -> dict[str, Any]:
    return {"count": len(messages), "messages": messages}
