"""The other process of `test_across_processes.py`: `python far_shop.py STORE [CHANGE]`.

Each payment is a line in the file `paid`, which outlives the process.
"""

import asyncio
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from applications_support import PNG, Parrot, running

from olane import Call, Delta, File, LaneNode, tool, workflow
from olane.records import Reply, ToolCall

PAID = Path("paid")


@dataclass
class Order:
    id: str
    cents: int


def note(cents):
    with PAID.open("a") as file:
        file.write(f"{cents}\n")


class Clerk(Parrot):
    async def reply(self, conversation, emit):
        if any(spec.name == "final_answer" for spec in conversation.tools):
            pieces = ['{"id": "A17", ', '"cents": 5}']
            for piece in pieces:
                emit(Delta(tool="final_answer", arguments=piece))
                await asyncio.sleep(0.2)
            return Reply(calls=(ToolCall("1", "final_answer", "".join(pieces)),))
        return await super().reply(conversation, emit)


class Shop(LaneNode):
    """Refunds."""

    def __init__(self):
        model = Clerk(
            "shop",
            refund=[[("refund", {"cents": 5})]],
            pay=[[("pay", {"cents": 7})]],
            where=[[("locate", {})]],
            scan=[[("scan", {"size": 2**25})]],
        )
        super().__init__("o://shop", model=model)
        self._model = model

    @tool(read_only=True, hidden=True)
    async def seen(self) -> list[str]:
        return self._model.seen

    @tool(read_only=True)
    async def order(self, order_id: str) -> Order:
        return Order(order_id, 500)

    @tool(read_only=True)
    async def scan(self, size: int) -> File:
        return File(PNG.ljust(size, b"."), "scan.png")

    @tool
    async def pay(self, cents: int) -> str:
        note(cents)
        return f"paid {cents}"

    @tool(requires_approval=True)
    async def refund(self, cents: int) -> str:
        note(cents)
        return f"refunded {cents}"

    @workflow
    async def refund_order(self, order_id: str, call: Call) -> list[str]:
        began = await call.now()
        if Path("die").exists():  # noqa: ASYNC240
            os._exit(9)
        if "no calls" in sys.argv:
            return []
        order = await call.tool(self.order, "B1" if "other values" in sys.argv else order_id)
        done = await call.tool(self.refund, cents=order.cents)
        return [done, began.isoformat()]

    @workflow
    async def side_by_side(self, count: int, call: Call) -> list[str]:
        async def one(number):
            for _ in range(number):  # so that some tasks wait while others have far to go
                await call.tool(self.order, f"A{number}")
            await call.spawn(f"check {number}")
            await call.tool(self.pay, cents=number)
            return await call.tool(self.refund, cents=100 + number)

        return await asyncio.gather(*map(one, range(count)))

    @workflow
    async def around(self, address: str, method: str, call: Call) -> list[str]:
        before = await call.tool(self.pay, cents=1)
        return [before, await call.use(address, method), await call.tool(self.pay, cents=2)]

    @workflow
    async def describe(self, call: Call) -> File:
        scan = await call.tool(self.scan, size=100)
        await call.spawn("describe", files=[scan])
        return scan

    @workflow
    async def in_time(self, call: Call) -> str:
        answer = asyncio.create_task(call.ask("Go on?"))
        timer = asyncio.create_task(call.wait_until(await call.now() + timedelta(days=1)))
        await asyncio.wait([answer, timer], return_when=asyncio.FIRST_COMPLETED)
        timer.cancel()
        return await call.tool(self.refund, cents=int(answer.result()))


async def serve(store):
    async with running(store, Shop(), transport="ipc", adopt=True):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it never outlives its test


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
