"""An order that survives a kill at any point, with a charge that a person can edit.

python order_workflow.py A17         # reserves the stock, and waits for the approval
python order_workflow.py A17 4000    # approves a charge of 4,000 cents, and ships
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from olane import Call, Host, LaneNode, tool, workflow


@dataclass
class Receipt:
    cents: int
    parcel: str


def send(call: Call, request: str) -> None:
    """Stands for a service that, as payment services do, acts once on each idempotency key."""
    Path("sent").mkdir(exist_ok=True)
    Path("sent", call.idempotency_key).write_text(request)


class Orders(LaneNode):
    @tool(read_only=True)
    def price(self, order_id: str) -> int:
        return 4500

    @tool(idempotent=True)
    def reserve(self, order_id: str, call: Call) -> None:
        send(call, f"reserve {order_id}")

    @tool(idempotent=True, requires_approval=True)
    def charge(self, order_id: str, cents: int, call: Call) -> int:
        send(call, f"charge {order_id} {cents}")
        return cents

    @tool(idempotent=True)
    async def ship(self, order_id: str, call: Call) -> str:
        print("Booking the courier.", flush=True)
        await asyncio.sleep(1)
        send(call, f"ship {order_id}")
        return f"P-{order_id}"

    @workflow
    async def fulfil(self, order_id: str, call: Call) -> Receipt:
        price, _ = await asyncio.gather(
            call.tool(self.price, order_id), call.tool(self.reserve, order_id)
        )
        charged = await call.tool(self.charge, order_id, price)
        return Receipt(charged, await call.tool(self.ship, order_id))


async def main(order_id: str, cents: str | None = None) -> None:
    async with Host(store="sqlite:///orders.db") as host:
        orders = await host.start(Orders("o://orders"))
        # With its id, this finds the order's lane if it has started, and carries it on.
        params = {"order_id": order_id}
        lane = await host.lanes.run_workflow(orders, "fulfil", params, id=f"order-{order_id}")
        for wait in lane.waiting_on:
            if cents is None:
                print(f"Waiting for an approval of {wait.method} {wait.arguments}")
                return
            edited = json.loads(wait.arguments) | {"cents": int(cents)}
            await lane.approve(wait.call, arguments=edited, by="sales")
        print((await lane.wait()).result)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
