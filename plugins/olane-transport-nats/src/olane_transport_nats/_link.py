"""Links: ordered pairs of subjects, on a network that has no connections and may drop a message.

Each end of a link is a subject under its host's inbox. A frame goes to the other end, with its own
end and a serial number as the reply subject. So a lost frame shows as a gap, and the server's "no
responders" notice names the very frame that nobody took. An empty frame hangs up.
"""

import asyncio
import json
import uuid
from collections import deque
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from olane import ErrorCode, Limits, OlaneError
from olane.plugins.transports.wire import Link

# NATS does not say who published a message, and a name that the sender chose would prove nothing.
CALLER = "o://peer/nats"
_CONGESTED = 1000
_PROBE_SECONDS = 30


class NatsLink(Link):
    def __init__(self, links: "Links", peer: str, near: str, far: str) -> None:
        super().__init__(peer, CALLER, links.handler, links.limits)
        if links.client.max_payload < self.max_bytes:
            self.max_bytes = links.client.max_payload
            self.limit_name = "max_payload of the NATS server"
        self._links, self._near, self._far = links, near, far
        self._sent = self._taken = 0
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=1024)  # since we last heard from it

    def write(self, data: bytes) -> None:
        if len(data) > self._links.client.max_payload:
            self.lost("was owed a frame over the max_payload of the NATS server")
        elif not self.gone:
            self.congested = self._links.backlog > _CONGESTED
            self._links.send(self._far, f"{self._near}.{self._sent}", data)
            self._recent.append((self._sent, data))
            self._sent += 1

    def take(self, serial: int, data: bytes) -> None:
        if not data:
            self.lost("hung up")
        elif serial != self._taken:
            self.lost("had a frame dropped by NATS")
        else:
            self._taken += 1
            self._recent.clear()
            self.congested = self._links.backlog > _CONGESTED
            self.received(data)

    def bounced(self, serial: int) -> None:
        """No call in this frame or a later one ran, so each may be routed afresh."""
        for message in (json.loads(data) for each, data in self._recent if each >= serial):
            if "result" not in message and "id" in message:
                text = f"{self.peer} went away. The call was not delivered."
                self.abort(
                    message["id"], OlaneError(text, ErrorCode.NOT_FOUND, {"notServed": True})
                )
        self.lost("went away")

    def lost(self, why: str) -> None:
        if not self.gone:
            super().lost(why)
            self._recent.clear()
            self._links.send(self._far, f"{self._near}.{self._sent}", b"")
            del self._links.by_end[self._near]


class Links:
    """All the links of one connection to NATS."""

    def __init__(self, client: Client, handler: Any, limits: Limits) -> None:
        self.client, self.handler, self.limits = client, handler, limits
        self.name = uuid.uuid4().hex
        self.by_end: dict[str, NatsLink] = {}
        self._inbox = f"olane.link.{self.name}"
        self._dialled: dict[str, NatsLink] = {}
        self._outbox: asyncio.Queue[tuple[str, str, bytes]] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        await self.client.subscribe(f"{self._inbox}.>", cb=self._on_message)
        self._tasks = [asyncio.create_task(work) for work in (self._publish(), self._probe())]

    async def close(self, why: str) -> None:
        for link in list(self.by_end.values()):
            link.lost(why)
        if self._tasks:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._outbox.join()
        for task in self._tasks:
            task.cancel()
        self._outbox.put_nowait(("", "", b""))  # nats-py may swallow the cancellation

    def dial(self, host: str, peer: str) -> NatsLink:
        if (link := self._dialled.get(host)) is None or link.gone:
            name = uuid.uuid4().hex
            near, far = f"{self._inbox}.from-{name}", f"olane.link.{host}.to-{name}"
            link = self._dialled[host] = self.by_end[near] = NatsLink(self, peer, near, far)
        return link

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    def send(self, subject: str, reply: str, data: bytes) -> None:
        self._outbox.put_nowait((subject, reply, data))

    async def _publish(self) -> None:
        while (frame := await self._outbox.get())[0]:
            subject, reply, data = frame
            if subject.startswith(self._inbox):  # the server does not echo our own messages
                self._deliver(subject, reply, data)
            else:
                with suppress(NatsError, OSError):  # the connection is closing, and its links too
                    await self.client.publish(subject, data, reply)
            self._outbox.task_done()

    async def _on_message(self, message: Msg) -> None:
        if (message.headers or {}).get("Status") != "503":
            return self._deliver(message.subject, message.reply, message.data)
        near, _, serial = message.subject.rpartition(".")
        if link := self.by_end.get(near):
            link.bounced(int(serial))
        return None

    def _deliver(self, near: str, reply: str, data: bytes) -> None:
        far, _, serial = reply.rpartition(".")
        if not (far.startswith("olane.link.") and serial.isdecimal()):
            return
        if data and near not in self.by_end:
            self.by_end[near] = NatsLink(self, CALLER, near, far)
        if link := self.by_end.get(near):
            link.take(int(serial), data)

    async def _probe(self) -> None:
        """A peer that died while idle is noticed only when something is sent to it."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            self._dialled = {host: link for host, link in self._dialled.items() if not link.gone}
            for link in list(self.by_end.values()):
                link.notify("rpc.ping")
