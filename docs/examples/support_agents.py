"""A triage agent that hands over to specialists, with guardrails on what goes in and comes out.

python support_agents.py    # needs ANTHROPIC_API_KEY. Type a message on each line
"""

import asyncio
import re
import sys

from olane import Host, LaneFailedError, LaneNode, Middleware, OlaneError, tool

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){15}\d\b")


class NoCardNumbers(Middleware):
    """On input. The model never sees the message, in this turn or a later one."""

    async def model(self, request, proceed):
        if CARD_NUMBER.search(request.lane.intent):
            raise OlaneError("Please do not send card numbers here.")
        return await proceed(request)


class NoPromises(Middleware):
    """On output. It holds the text back until it has read all of it."""

    async def model(self, request, proceed):
        held = []
        reply = await proceed(request.replace(emit=held.append))
        if "guarantee" in reply.text.lower():
            raise OlaneError("A colleague will answer that by email.")
        for delta in held:
            request.emit(delta)
        return reply


class Billing(LaneNode):
    """Invoices, charges and refunds."""

    instructions = "You sort out billing. Refund only what was charged twice."

    @tool(read_only=True)
    def charges(self, order_id: str) -> list[int]:
        """The cents of each charge for an order."""
        return [1250, 1250]

    @tool(requires_approval=True)
    def refund(self, order_id: str, cents: int) -> str:
        """Refund a charge."""
        return f"Refunded {cents} cents."


class Delivery(LaneNode):
    """Where parcels are, and when they arrive."""

    @tool(read_only=True)
    def track(self, order_id: str) -> str:
        """Where an order's parcel is."""
        return "In Lyon, due on Monday."


class Triage(LaneNode):
    instructions = "You greet customers, and hand each request to the right specialist."
    reach = ("o://billing/intent", "o://delivery/intent")
    offer = ("handoff",)


async def main() -> None:
    # On the host, the guardrails cover every agent.
    async with Host(model="anthropic", plugins=[NoCardNumbers(), NoPromises()]) as host:
        await host.start(Billing("o://billing"))
        await host.start(Delivery("o://delivery"))
        triage = await host.start(Triage("o://triage"))
        while message := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                lane = await triage.run(message, thread="support", scope="customer-1")
            except LaneFailedError as error:
                lane = error.lane
            while waits := await lane.open_waits():
                for _, wait in waits:
                    question = f"Allow {wait.method} {wait.arguments}? [y/n] "
                    is_allowed = await asyncio.to_thread(input, question) == "y"
                    await (lane.approve if is_allowed else lane.deny)(wait.call, by="supervisor")
                await lane.wait()
            print(lane.error or lane.result)


if __name__ == "__main__":
    asyncio.run(main())
