"""A host's connection to NATS. `WireTransport` speaks the protocol over the links made here."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from nats.aio.client import Client
from nats.errors import Error as NatsError

from olane import ErrorCode, Host, OlaneError
from olane.kit import logger, redacted_message
from olane.plugins.transports.wire import Link, WireTransport
from olane_transport_nats._directory import Directory
from olane_transport_nats._link import Links

__all__ = ["NatsTransport"]

_RETRY_SECONDS = 0.25
_SERVER = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?")
_DEFAULTS: dict[str, Any] = {"name": "olane", "connect_timeout": 5, "ping_interval": 10}
# nats-py's own reconnection would send, blind, the frames that it had kept back meanwhile.
_FIXED: dict[str, Any] = {
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    "no_echo": True,
    "inbox_prefix": "olane.reply",  # so that one permission covers all
}


class _Connection(NamedTuple):
    client: Client
    links: Links
    directory: Directory
    closed: asyncio.Event


class NatsTransport(WireTransport):
    """`options` go to nats-py's `connect`: `tls` and `user_credentials`, for example."""

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__()
        self._options: dict[str, Any] = _DEFAULTS | _parse(url) | options | _FIXED
        self._where = ", ".join(self._options["servers"])
        self._connection: _Connection | None = None
        self._wanted: dict[str, str] = {}  # the addresses to serve, with the last refusal of each

    async def open(self, host: Host) -> None:
        await super().open(host)
        self._connection = await self._connect(settling=0.5)
        self.in_background(self._stay_connected())

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        await super().close()
        if connection:
            serving = [task for link in connection.links.by_end.values() for task in link.serving]
            await asyncio.sleep(0)  # a task answers its cancellation only once it has begun
            for task in serving:
                task.cancel()
            if serving:
                await asyncio.wait(serving, timeout=1)
            await _hang_up(connection, "was left by this host")

    async def _connect(self, settling: float) -> _Connection:
        client, closed, limits = Client(), asyncio.Event(), self.host.router.limits
        causes: list[Exception] = []

        async def on_error(error: Exception) -> None:
            causes[:] = [error]
            if client.is_connected:
                logger.warning("NATS at %s: %s", self._where, redacted_message(error))

        async def on_close() -> None:
            closed.set()

        links = Links(client, self.server.handle, limits)
        directory = Directory(client, links.name, limits.silence_seconds)
        connection = _Connection(client, links, directory, closed)
        try:
            await client.connect(**self._options, error_cb=on_error, closed_cb=on_close)
            await links.open()
            await directory.open(settling)
        except BaseException as error:
            await _hang_up(connection, "could not be reached")
            if not isinstance(error, NatsError | OSError):
                raise
            raise self._explain(causes[0] if causes else error) from None
        return connection

    def _explain(self, cause: Exception) -> OlaneError:
        if "authorization" in str(cause).lower():
            return OlaneError(f"NATS at {self._where} refused the login.", ErrorCode.NOT_AUTHORIZED)
        # The server hangs up as it refuses, and sometimes that arrives first.
        hint = " It may have refused the login." if isinstance(cause, ConnectionResetError) else ""
        message = f"NATS at {self._where} cannot be reached: {redacted_message(cause)}.{hint}"
        return OlaneError(message, ErrorCode.FAILED_TO_DIAL_TARGET)

    async def _stay_connected(self) -> None:
        while connection := self._connection:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await connection.closed.wait()
            if connection.closed.is_set():
                await connection.links.close("was cut off with our connection to NATS")
                await self._reconnect()
            await self._register_again()

    async def _reconnect(self) -> None:
        logger.warning("The connection to NATS at %s was lost.", self._where)
        while self._connection:
            with suppress(OlaneError):
                connection = await self._connect(settling=2)
                if self._connection:
                    self._connection = connection
                else:  # we were closed meanwhile, and nats-py swallowed the cancellation
                    await _hang_up(connection, "was left by this host")
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _register_again(self) -> None:
        for address, refusal in list(self._wanted.items()):
            try:
                if address in self._wanted and address not in self._up.directory.served:
                    await self._up.directory.register(address)
                    if address not in self._wanted:
                        await self.unregister(address)
            except (OlaneError, NatsError) as error:
                if address in self._wanted and refusal != str(error):
                    logger.error("%s", redacted_message(error))
                    self._wanted[address] = str(error)

    @property
    def _up(self) -> _Connection:
        if self._connection is None or self._connection.client.is_closed:
            raise self._not_connected()
        return self._connection

    def _not_connected(self) -> OlaneError:
        message = f"This host is not connected to NATS at {self._where}. Nothing was sent."
        return OlaneError(message, ErrorCode.FAILED_TO_DIAL_TARGET)

    async def register(self, address: str) -> None:
        try:
            await self._up.directory.register(address)
        except NatsError as error:
            raise self._not_connected() from error
        self._wanted[address] = ""

    async def unregister(self, address: str) -> None:
        self._wanted.pop(address, None)
        if self._connection:
            await self._connection.directory.unregister(address)

    async def addresses(self) -> Sequence[str]:
        return await self._up.directory.addresses()

    async def look_up(self, address: str) -> tuple[str, Link]:
        name, host = await self._up.directory.look_up(address)
        return name, self._up.links.dial(host, f"The host of {name}")


async def _hang_up(connection: _Connection, why: str) -> None:
    await connection.links.close(why)
    with suppress(NatsError, OSError):
        async with asyncio.timeout(2):
            await connection.client.close()


def _parse(url: str) -> dict[str, Any]:
    """Keep the secret apart from the servers' names, which errors quote."""
    secret, _, servers = url.strip().partition(":")[2].removeprefix("//").rpartition("@")
    names = servers.removesuffix("/").split(",")
    if not all(map(_SERVER.fullmatch, names)):
        raise OlaneError(
            "The transport's URL is not of the form nats://[USER:PASSWORD@|TOKEN@]HOST[:PORT], "
            "with commas between several HOST:PORT.",
            ErrorCode.NOT_CONFIGURED,
        )
    options: dict[str, Any] = {"servers": [f"nats://{name}" for name in names]}
    user, has_password, password = secret.partition(":")
    if has_password:
        return options | {"user": unquote(user), "password": unquote(password)}
    return options | {"token": unquote(secret) or None}
