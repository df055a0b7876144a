"""Discovery with no leader: whoever serves an address subscribes to a subject made from it.

The server drops a dead host's subscriptions, and says at once when a subject has none.
"""

import asyncio
import hashlib
import json
import os
import random
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from olane import ErrorCode, OlaneError
from olane.kit import no_node, prefixes

_ROLL_CALL = "olane.roll"


def _subject(kind: str, address: str) -> str:
    """An address may have dots and be long, so its hash stands for it."""
    return f"olane.{kind}.{hashlib.sha256(address.encode()).hexdigest()}"


class Directory:
    def __init__(self, client: Client, name: str, patience: float) -> None:
        self._client, self._name, self._patience = client, name, patience
        self._owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._served: dict[str, list[Subscription]] = {}
        self._hosts: set[str] = set()
        self._loop = asyncio.get_running_loop()

    @property
    def served(self) -> Collection[str]:
        return self._served.keys()

    async def open(self, settling: float) -> None:
        """For `settling` seconds, other hosts may be yet to answer or to reconnect."""
        await self._answer(f"olane.list.{self._name}", lambda: list(self._served))
        for subject in (_ROLL_CALL, f"{_ROLL_CALL}.{self._name}"):
            await self._client.subscribe(subject, cb=self._on_roll_call)
        await self._client.publish(_ROLL_CALL, self._name.encode(), f"{_ROLL_CALL}.{self._name}")
        self._settled_at = self._loop.time() + settling

    async def _on_roll_call(self, message: Msg) -> None:
        """A host that asks is told who serves nodes. One that does not ask serves some."""
        if message.reply and self._served:
            await message.respond(self._name.encode())
        elif not message.reply and message.data.isalnum():
            self._hosts.add(message.data.decode())

    async def _answer(self, subject: str, value: Callable[[], Any]) -> Subscription:
        async def respond(message: Msg) -> None:
            await message.respond(json.dumps(value()).encode())

        return await self._client.subscribe(subject, cb=respond)

    async def _ask(self, subject: str, about: str) -> Any:
        """Another host's answer, or None if nobody else has the subject."""
        try:
            return json.loads((await self._client.request(subject, timeout=self._patience)).data)
        except NoRespondersError:
            return None
        except (NatsError, ValueError) as error:
            raise OlaneError(
                f"NATS gave no answer about {about}. Its host may be frozen, this user may lack "
                "permission for olane.>, or another program may subscribe there.",
                ErrorCode.FAILED_TO_DIAL_TARGET,
            ) from error

    async def register(self, address: str) -> None:
        # Each claims before it asks, so of two that start together at least one sees the other.
        claims = _subject("claim", address)
        for attempt in range(1, 9):
            claim = await self._answer(claims, lambda: [self._owner, address in self._served])
            try:
                if not (rival := await self._ask(claims, address)):
                    node = await self._answer(_subject("node", address), lambda: self._name)
                    self._served[address] = [node, claim]
                    await self._client.publish(_ROLL_CALL, self._name.encode())
                    return await self._client.flush()
            finally:
                if address not in self._served:
                    await claim.unsubscribe()
            owner, has_won = rival
            if has_won:
                break
            await asyncio.sleep(random.random() * attempt / 20)
        raise OlaneError(
            f"{address} is already served by {owner!s:.200}, so {self._owner} cannot have it.",
            ErrorCode.INVALID_STATE,
        )

    async def unregister(self, address: str) -> None:
        with suppress(NatsError):  # without a connection there is no subscription either
            for subscription in self._served.pop(address, ()):
                await subscription.unsubscribe()
            await self._client.flush(1)

    async def look_up(self, address: str) -> tuple[str, str]:
        """The longest served name that the address starts with, and the name of its host."""
        while True:
            settled = self._loop.time() >= self._settled_at
            for name in prefixes(address):
                if name in self._served:
                    return name, self._name
                if host := await self._ask(_subject("node", name), name):
                    return name, str(host)
            if settled:
                raise no_node(address, await self.addresses())
            await asyncio.sleep(0.05)

    async def addresses(self) -> list[str]:
        await asyncio.sleep(self._settled_at - self._loop.time())
        found = await asyncio.gather(*map(self._addresses_of, self._hosts))
        return sorted(set(self._served).union(*found))

    async def _addresses_of(self, host: str) -> list[str]:
        with suppress(OlaneError, TimeoutError):  # one frozen host must not hide the others
            async with asyncio.timeout(self._patience / 4):
                if (found := await self._ask(f"olane.list.{host}", "a host")) is not None:
                    return list(found)
            self._hosts.discard(host)
        return []
