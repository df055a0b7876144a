"""`o://agents`. Every host has it, so it loads and opens nothing until it is needed."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING, Any

from olane import Call, Host, Node, OlaneError, kit, tool
from olane.plugins import agents

if TYPE_CHECKING:
    from olane.plugins.agents._broker import Broker
    from olane.plugins.agents._lane_mail import LaneMail

SWEEP_SECONDS = 60
# The scope, in the host's store, of the questions that its lanes wait on: message id to lane id.
QUESTIONS = '"olane.agents"'


class AgentRegistryNode(Node):
    """The agent sessions on this machine: list them, write to them, ask them."""

    system_node = True

    def __init__(self, host: Host) -> None:
        super().__init__("o://agents")
        self._host = host
        self._home = kit.home()
        self._opened: Broker | None = None

    @property
    def _broker(self) -> "Broker":
        self._opened = self._opened or agents.Broker(self._home)
        return self._opened

    @cached_property
    def _lanes(self) -> "LaneMail":
        from olane.plugins.agents._lane_mail import LaneMail

        return LaneMail(self._host, self._broker, QUESTIONS)

    async def on_start(self) -> None:
        await self._look_after()
        self._timer = asyncio.create_task(self._keep_looking())

    async def on_stop(self) -> None:
        self._timer.cancel()
        if self._opened:
            await self._lanes.close()
            self._opened.close()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await self._look_after()

    async def _look_after(self) -> None:
        try:
            if (self._home / "agents.db").exists() and await self._host.store.keys(QUESTIONS, ""):
                await self._lanes.take_up()
            if self._opened:
                await asyncio.to_thread(self._opened.sweep)
        except (OlaneError, OSError) as error:
            kit.logger.warning("o://agents could not be swept: %s", kit.redacted_message(error))

    @tool(idempotent=True)
    async def register(
        self, address: str, card: dict[str, Any], registeringPid: int | None = None
    ) -> dict[str, Any]:
        """Enter an agent, which must then send a heartbeat every 30 seconds."""
        whole = agents.AgentCard.from_json(card | {"url": address})
        session = await asyncio.to_thread(self._broker.register, whole, registeringPid)
        return {"ok": True, "address": session.address, "registeredAt": session.last_seen}

    @tool(idempotent=True)
    async def deregister(self, address: str) -> dict[str, Any]:
        """Take an agent off the list. Its mail stays."""
        was = await asyncio.to_thread(self._broker.deregister, address)
        return {"ok": True, "address": address, "wasRegistered": was}

    @tool(idempotent=True)
    async def heartbeat(self, address: str) -> dict[str, Any]:
        """Show that an agent is alive."""
        if not await asyncio.to_thread(self._broker.heartbeat, address):
            return {"ok": False, "address": address, "reason": "not-registered"}
        session = await asyncio.to_thread(self._broker.session, address)
        return {"ok": True, "address": address, "lastHeartbeatAt": session.last_seen}

    @tool(read_only=True, name="list")
    async def list_agents(
        self, kind: str | None = None, user: str | None = None, live: bool | None = None
    ) -> dict[str, Any]:
        """The registered agents, with what each is doing."""
        broker = self._broker

        def entries() -> list[dict[str, Any]]:
            return [
                session.as_json()
                | {"card": session.card.as_json(), "live": session.status != "gone"}
                | {"lastHeartbeatAt": session.last_seen, "registeringPid": session.pid}
                for session in broker.sessions()
                if session.registered
                and kind in (None, session.kind)
                and user in (None, session.card.olane.user)
                and live in (None, session.status != "gone")
            ]

        found = await asyncio.to_thread(entries)
        return {"count": len(found), "entries": found}

    @tool(idempotent=True)
    async def sweep(self) -> dict[str, int]:
        """Take dead agents off the list now."""
        return await asyncio.to_thread(self._broker.sweep)

    @tool(idempotent=True)
    async def send(self, to: str, text: str, call: Call) -> dict[str, Any]:
        """Send a message to the session with this name or address, without waiting."""
        return (await self._lanes.send(to, text, call)).as_json()

    @tool(idempotent=True)
    async def ask(self, to: str, question: str, call: Call) -> str:
        """Ask the session with this name or address, and wait for its reply."""
        return await self._lanes.ask(to, question, call)
