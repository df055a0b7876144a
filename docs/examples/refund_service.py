"""A refund service that any number of workers can run, and that survives their restarts.

    pip install fastapi gunicorn
    cd docs/examples
    OLANE_STORE=sqlite:///lanes.db gunicorn refund_service:app -k asgi --workers 4 --preload

    PUT  /requests/ID           {"text": "Refund order A17"} starts a lane, once however often sent
    GET  /requests/ID           its status, what it waits for, and its result
    GET  /requests/ID/events    server-sent events; Last-Event-ID picks the stream up again
    POST /requests/ID/approval  {"call": "2.1", "approved": true}

It trusts the header X-Tenant. A real service takes the tenant from its login, and lets only staff
approve. The model is OLANE_MODEL. Refunds are "paid" into the file REFUNDS_FILE.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any
from uuid import NAMESPACE_URL, uuid5

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from olane import Call, ErrorCode, Event, Host, Lane, LaneNode, OlaneError, tool

ORDERS = {"A17": {"item": "teapot", "cents": 2400}, "B42": {"item": "desk lamp", "cents": 5900}}
# A stopping server waits for its streams, and the host must still have time to close after that.
STREAM_SECONDS = 10
STATUSES = {
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.INVALID_STATE: 409,
    ErrorCode.INTERNAL_ERROR: 500,
    ErrorCode.NOT_CONFIGURED: 500,
}


class Shop(LaneNode):
    """Orders and refunds."""

    @tool(read_only=True)
    def order(self, order_id: str) -> dict[str, Any]:
        """Look up an order's item and its price in cents."""
        if order_id not in ORDERS:
            raise LookupError(f"There is no order {order_id}.")
        return ORDERS[order_id]

    @tool(requires_approval=True)
    def refund(self, order_id: str, cents: int, call: Call) -> str:
        """Pay money back for an order."""
        payment = {"tenant": call.scope, "order": order_id, "cents": cents}
        with Path(os.environ.get("REFUNDS_FILE", "refunds.jsonl")).open("a") as file:
            file.write(json.dumps(payment) + "\n")
        return f"Refunded {cents} cents."


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Each worker is a host on the store in OLANE_STORE, and takes up what the others leave.
    async with Host() as host:
        app.state.host, app.state.shop = host, await host.start(Shop("o://shop"))
        yield


app = FastAPI(lifespan=lifespan)
Tenant = Annotated[str, Header(alias="X-Tenant")]


def lane_id(tenant: str, request_id: str) -> str:
    """Ids are unique in the whole store, and two tenants may choose the same one."""
    return str(uuid5(NAMESPACE_URL, json.dumps([tenant, request_id])))


async def find_lane(request_id: str, tenant: Tenant) -> Lane:
    host: Host = app.state.host
    return await host.lanes.load(lane_id(tenant, request_id), scope=tenant)


FoundLane = Annotated[Lane, Depends(find_lane)]


@app.put("/requests/{request_id}", status_code=202)
async def start(request_id: str, tenant: Tenant, text: Annotated[str, Body(embed=True)]) -> Any:
    lane = await app.state.shop.submit(text, id=lane_id(tenant, request_id), scope=tenant)
    return lane.as_json()


@app.get("/requests/{request_id}")
async def show(lane: FoundLane) -> Any:
    return lane.as_json()


@app.get("/requests/{request_id}/events")
async def events(lane: FoundLane, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    """The stream ends when the lane does, when it needs an approval, or after STREAM_SECONDS."""
    stream = lane.events(last_event_id)
    deadline = asyncio.get_running_loop().time() + STREAM_SECONDS

    async def next_event() -> Event | None:
        try:
            async with asyncio.timeout_at(deadline):
                return await anext(stream, None)
        except TimeoutError:
            return None

    async def lines() -> AsyncIterator[str]:
        async with aclosing(stream):
            while event := await next_event():
                # These two hold the system prompt and the lane's rules, which are not the client's.
                if event.type not in ("start", "prompt"):
                    position = f"id: {event.position}\n" if event.position else ""
                    yield f"{position}data: {json.dumps(event.as_json())}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


@app.post("/requests/{request_id}/approval", status_code=204)
async def decide(
    lane: FoundLane, call: Annotated[str, Body()], approved: Annotated[bool, Body()]
) -> None:
    await (lane.approve(call) if approved else lane.deny(call))


@app.exception_handler(OlaneError)
async def explain(_: Request, error: OlaneError) -> JSONResponse:
    return JSONResponse({"error": error.message}, STATUSES.get(error.code, 400))
