"""The application that is upgraded. It runs unchanged on Olane 0.1.0 and on today's code.

The stores `fixtures/upgrade-1.*` hold its lanes, so its tools must keep making the same calls.
"""

import asyncio
import re
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from olane import Call, Capability, CapabilityResult, Host, LaneNode, Node, OlaneError, Policy, tool
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.records import Notice, Reply, Usage
from olane.testing import FunctionModel


class Ledger:
    """What was done to the world outside, each with its idempotency key."""

    def __init__(self):
        self.effects = []

    def note(self, what, call):
        self.effects.append([what, call.idempotency_key])
        return f"did {what}"

    def model_is_asked(self, turn):
        pass

    async def charge_is_confirmed(self):
        pass


@dataclass
class Verdict:
    order: str
    cents: int


@dataclass
class Parcel:
    order: str


class Bank(Node):
    def __init__(self, ledger):
        super().__init__("o://bank")
        self._ledger = ledger

    def resolve_path(self, path):
        kind, _, account = path.partition("/")
        return ("credit", {"account": account}) if kind == "accounts" else (path, {})

    @tool
    async def credit(self, account: str, cents: int, call: Call) -> str:
        return self._ledger.note(f"credit {account} {cents}", call)


class Reports(Configurable):
    settings = {"region": Setting("The sales region.")}
    remember_settings = True

    @tool(read_only=True)
    async def report(self, call: Call) -> str:
        return f"Sales in the {self.setting('region', call)} are up."


class Shop(LaneNode):
    def __init__(self, address, ledger):
        super().__init__(address)
        self._ledger = ledger

    @tool
    async def mail(self, text: str, call: Call) -> str:
        return self._ledger.note(f"mail {text}", call)

    @tool(idempotent=True)
    async def charge(self, order: str, call: Call) -> str:
        charged = self._ledger.note(f"charge {order}", call)
        await self._ledger.charge_is_confirmed()
        return charged

    @tool(requires_approval=True)
    async def refund(self, order: str, call: Call, cents: int = 100) -> str:
        return self._ledger.note(f"refund {order} {cents} as {call.deps}", call)

    @tool(read_only=True)
    async def ask_user(self, question: str, call: Call) -> str:
        return await call.ask(question)

    @tool(idempotent=True)
    async def remind(self, days: int, call: Call) -> str:
        await call.use("o://shop", "mail", {"text": "first notice"})
        now = datetime.fromtimestamp(time.time_ns() / 1e9, UTC)
        await call.wait_until(now + timedelta(days=days))
        return await call.use("o://shop", "mail", {"text": "reminder"})

    @tool(idempotent=True)
    async def settle(self, order: str, call: Call) -> list[str]:
        """Its inner calls are matched by their order."""
        done = [await call.use("o://shop", "mail", {"text": f"settling {order}"})]
        done.append(await call.use("o://bank/credit", params={"cents": 1, "account": "north"}))
        done.append(await call.use("o://bank/accounts/south", params={"cents": 2}))
        with suppress(OlaneError):
            await call.use("o://bank", "credit", {"account": "no amount"})
        done.append(await call.ask("Which réason?"))
        done.append(await call.use("o://shop/refund", params={"order": order}))
        done.append(await call.use("o://shop", "refund", {"order": order, "cents": 5}))
        return done

    @tool(idempotent=True)
    async def split(self, order: str, call: Call) -> list[str]:
        """Its inner calls are matched by their keys."""
        done = await asyncio.gather(
            call.use("o://bank/accounts/north", params={"cents": 3}, key="to.north"),
            call.use("o://bank/accounts/south", params={"cents": 4}, key="to.south"),
        )
        done.append(await call.use("o://shop", "refund", {"order": order}, key="rest"))
        done.append(await call.ask("Which note?", key="note"))
        return done

    @tool(idempotent=True)
    async def delegate(self, scripts: list[str], call: Call, node: str = "o://shop") -> list[str]:
        """It runs sub-lanes one after the other."""
        return [(await call.spawn(f"Do [{each}]", node)).result for each in scripts]


class Desk(LaneNode):
    def __init__(self, ledger):
        super().__init__("o://desk")
        self._ledger = ledger

    @tool(requires_approval=True)
    async def stamp(self, call: Call) -> str:
        return self._ledger.note("stamp", call)


class Ship(Capability):
    """No host has it. It is given to one lane."""

    type = "ship"
    description = "Ship an order."
    parameters = Parcel
    requires_approval = True

    def __init__(self, ledger):
        self._ledger = ledger

    async def run(self, call):
        shipped = self._ledger.note(f"ship {call.config.order}", call)
        return CapabilityResult("insure", shipped)


class Insure(Capability):
    """A step of its own, which no model is offered."""

    type = "insure"
    orchestrates = True

    async def run(self, call):
        await call.use("o://shop", "mail", {"text": "insurer"})
        return CapabilityResult(result=await call.use("o://shop", "refund", {"order": "premium"}))


class Oversight(Policy):
    name = "oversight"

    async def check(self, call):
        is_large = call.method == "credit" and call.arguments["cents"] > 1000
        return "ask" if is_large or (call.address, call.method) == ("o://desk", "intent") else None


def asking(name, **arguments):
    return [(name, arguments)]


MAIL = asking("mail", text="hello")
REFUND = asking("refund", order="Ä17")
# So that the lane waits, and changes hosts, once more after the upgrade.
LAST = asking("refund", order="last", cents=1)
FAR_OFF = "2999-01-01T00:00:00+00:00"
NORTH = asking("configure", address="o://reports", values={"region": "north"})
PLAN = [
    {"id": "a", "intent": "Do [child]"},
    {"id": "b", "intent": "Do [child]"},
    {"id": "c", "intent": "Do [mail]"},
    {"id": "d", "intent": "Do [child]", "needs": ["a", "c"]},
]
SCRIPTS = {
    "mail": [MAIL],
    "refund": [MAIL, REFUND, LAST],
    "two-refunds": [[*REFUND, *MAIL, *asking("refund", order="B2")], LAST],
    "credit": [asking("credit", cents=5000, account="north"), LAST],
    "question": [MAIL, asking("ask_user", question="Which örder?"), LAST],
    "remind": [asking("remind", days=1), LAST],
    "remind-much-later": [asking("remind", days=300_000)],
    "wait": [MAIL, asking("wait", until="2024-02-01T00:00:00+00:00"), LAST],
    "charge": [MAIL, asking("charge", order="A17"), LAST],
    "settle": [asking("settle", order="A17"), LAST],
    "split": [asking("split", order="A17"), LAST],
    "child": [MAIL, REFUND],
    "children": [asking("delegate", scripts=["mail", "child", "child"]), LAST],
    "middle": [MAIL, asking("delegate", scripts=["child"]), LAST],
    "grandchild": [asking("delegate", scripts=["middle"]), LAST],
    "stamp": [asking("stamp")],
    "specialist": [asking("delegate", scripts=["stamp"], node="o://desk"), LAST],
    "plan": [asking("multiple_step", steps=PLAN), LAST],
    "typed": [REFUND, LAST, asking("final_answer", order="A17", cents=100)],
    "ship": [asking("ship", order="A17"), LAST],
    "overflow": [MAIL, Reply(stop="overflow")],
    "summarized": [REFUND, LAST],
    "configure": [NORTH, asking("charge", order="report"), asking("report")],
    "configure-and-wait": [NORTH, REFUND, asking("report"), LAST],
    "configure-by-asking": [asking("configure", address="o://reports"), asking("report"), LAST],
    "report": [asking("report")],
    "schedule": [asking("schedule", intent="Do [mail]", every_seconds=86400, first=FAR_OFF), LAST],
}


def next_turn(conversation):
    """Play the script that was named last, and then repeat what its calls gave."""
    if conversation.aside:
        return "The customer has had a mail. Go on with [summarized]."
    script, played, told = [], 0, []
    for message in conversation.messages:
        if isinstance(message, Notice):
            names = [name for name in re.findall(r"\[(\S+)\]", message.text) if name in SCRIPTS]
            if names:
                script, played, told = SCRIPTS[names[-1]], 0, []
        elif isinstance(message, Reply):
            played += 1
        else:
            told += [each.text for each in message if each.call.name not in ("wait", "schedule")]
    if played < len(script):
        return script[played]
    return Reply("; ".join(told), usage=Usage(7, 3))


@asynccontextmanager
async def application(store, ledger, *, adopt=False):
    def reply(conversation):
        turn = next_turn(conversation)
        ledger.model_is_asked(turn)
        return turn

    def deps(scope):
        return scope["tenant"] if scope else "nobody"

    options = {"model": FunctionModel(reply), "plugins": [Oversight()], "deps": deps}
    async with Host(store=store, adopt=adopt, **options) as host:
        await host.start(Bank(ledger))
        await host.start(Reports("o://reports"))
        await host.start(Desk(ledger))
        await host.start(Shop("o://shop", ledger))
        yield host


def own_capabilities(host, ledger):
    return [host.capabilities["evaluate"], host.capabilities["execute"], Ship(ledger), Insure()]


async def answer(lane, kind, name):
    if kind == "approval":
        await lane.approve(name)
    elif kind == "answer":
        await lane.answer("east", name)
    elif kind == "outcome":
        await lane.resolve(name, result="it went through")


async def finish(store, ledger, lane_id):
    """Take a lane to its end, with a new host for each wait. Returns it, and what was asked."""
    asked = []
    for _ in range(10):
        async with application(store, ledger) as host:
            own = {"capabilities": own_capabilities(host, ledger)} if "ship" in lane_id else {}
            lane = await host.lanes.resume(lane_id, **own)
            waits = await lane.open_waits()
            if lane.status.ended or [wait.kind for _, wait in waits] == ["time"]:
                return lane, asked
            for owner, wait in waits:
                asked.append(f"{wait.kind} {wait.method}".strip())
                await answer(owner, wait.kind, wait.id)
    raise AssertionError(f"Lane {lane_id} keeps waiting: {asked}")
