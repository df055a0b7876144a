"""One application with a workflow, a handoff and files, for the plugins that read or repeat it."""

import asyncio
from datetime import timedelta

from applications_support import PNG, Bank, Parrot

from olane import Call, File, LaneNode, OlaneError, tool, workflow

LOCATE = {"name": "locate"}
SCRIPTS = {
    "money": [[("handoff", {"to": "o://billing"})]],
    "refund": [[("refund", {"cents": 5})]],
    "look": [[("scan", {}), ("raw", {}), ("sizes", {})]],
    "where": [[("locate", {})]],
    "order": [[("settle", {"order": "A17"})]],
    "price": [[("price", {"order": "A17"})]],
}


class Store(LaneNode):
    def __init__(self, bank=None, **options):
        self.bank = bank or Bank()
        options.setdefault("model", Parrot("store", **SCRIPTS))
        reach = ["o://billing/intent"]
        super().__init__(
            "o://store", tools=self.bank.tools, reach=reach, offer=["handoff"], **options
        )
        self.cents = 500
        self.image = PNG
        self.is_down = False

    @tool(read_only=True)
    async def price(self, order: str) -> int:
        return self.cents

    @tool(read_only=True)
    async def scan(self) -> list[File]:
        return [File(self.image, "scan.png")]

    @tool(read_only=True)
    async def raw(self) -> bytes:
        return self.image

    @tool(read_only=True)
    async def sizes(self, call: Call) -> int:
        return len((await call.files())[0].data)

    @tool(read_only=True)
    async def stock(self) -> int:
        if self.is_down:
            raise OlaneError("The stock is down.")
        return 3

    @workflow
    async def settle(self, order: str, call: Call) -> str:
        time = await call.now()
        await call.tool(self.bank.pay, cents=await call.tool(self.price, order=order))
        return f"{await call.tool(self.stock)} left at {time}"

    @workflow
    async def give_back(self, call: Call) -> str:
        await call.tool(self.scan)
        return await call.tool(self.bank.refund, cents=await call.tool(self.price, order="A17"))

    @workflow
    async def in_time(self, call: Call) -> str:
        deadline = await call.now() + timedelta(seconds=0.5)
        answer = asyncio.create_task(call.ask("Go on?"))
        timer = asyncio.create_task(call.wait_until(deadline))
        done, pending = await asyncio.wait([answer, timer], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return answer.result() if answer in done else (timer.result() or "too late")


def billing(store):
    model = Parrot("billing", money=[[("owed", {}), ("pay", {"cents": 7})]])
    owed = tool(lambda: store.cents, name="owed", read_only=True)
    return LaneNode("o://billing", model=model, tools=[store.bank.pay, owed])


def nodes(bank=None, **options):
    store = Store(bank, **options)
    return [store, billing(store)]
