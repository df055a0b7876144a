"""A chat service for many users, which survives its restarts and can run as many workers.

    pip install ".[frontends]" uvicorn
    cd docs/examples
    export CHAT_USERS='{"a-long-random-token": "user-1"}' OLANE_STORE=sqlite:///chat.db
    uvicorn chat_service:app --timeout-graceful-shutdown 5

Point the AI SDK's `useChat` at /ai-sdk/, or an AG-UI client at /ag-ui/, with the header
`Authorization: Bearer TOKEN`. The model is OLANE_MODEL. Bookings go into the file bookings.jsonl.
"""

import json
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount

from olane import Call, Host, LaneNode, tool
from olane.plugins.frontends import Access, FrontEnd

USERS: dict[str, str] = json.loads(os.environ["CHAT_USERS"])
CENTS_AN_HOUR = {"attic": 1500, "garden room": 4000}


class Reception(LaneNode):
    """Meeting rooms."""

    instructions = "You book meeting rooms. Be brief."

    @tool(read_only=True)
    def rooms(self) -> dict[str, int]:
        """The rooms, each with its price in cents an hour."""
        return CENTS_AN_HOUR

    @tool(requires_approval=True)
    def book(self, room: str, hours: int, call: Call) -> str:
        """Book a room, at the user's own cost."""
        booking = {"user": call.scope, "room": room, "cents": CENTS_AN_HOUR[room] * hours}
        with Path("bookings.jsonl").open("a") as file:
            file.write(json.dumps(booking) + "\n")
        return f"Booked, for {booking['cents']} cents."


def authenticate(request: Request) -> Access | None:
    """Each user is a scope, so nobody sees or answers another's threads."""
    given = request.headers.get("Authorization", "").encode()
    for token, user in USERS.items():
        if secrets.compare_digest(given, f"Bearer {token}".encode()):
            return Access(scope=user, by=user, may_approve=True)
    return None


host = Host()
reception = Reception("o://reception")


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with host:
        await host.start(reception)
        yield


app = Starlette(
    routes=[
        Mount("/ai-sdk", FrontEnd(host, reception, protocol="ai-sdk", authenticate=authenticate)),
        Mount("/ag-ui", FrontEnd(host, reception, protocol="ag-ui", authenticate=authenticate)),
    ],
    lifespan=lifespan,
)
