"""The application's tools. Each does what its call's plan says, and enters that in the ledger."""

import asyncio
import contextvars

from olane import Call, Capability, CapabilityResult, UnknownOutcomeError
from simulation.files import file_named
from simulation.ledger import CARD, Run
from simulation.loop import Blocked
from simulation.steps import Steps

# Each request sets it, as a web framework sets its current user.
CLIENT = contextvars.ContextVar("client", default=None)


async def async_tool(purpose: str, amount: int, call: Call, target: str = "production"):
    """Do something."""
    work = ToolRun(purpose, amount, target, call)
    try:
        await asyncio.sleep(work.action.seconds)
        work.raise_if_planned()
        return work.finish(await Steps(work.entry, amount, call).take())
    finally:
        work.run.is_over = True


def sync_tool(purpose: str, amount: int, call: Call, target: str = "production"):
    """Do something, on a thread."""
    work = ToolRun(purpose, amount, target, call)

    def finish():
        work.run.is_over = True
        work.raise_if_planned()
        return work.finish([])

    return Blocked(work.action.seconds, finish)


class ToolRun:
    def __init__(self, purpose, amount, target, call):
        self.process = process = asyncio.get_running_loop()
        self.simulation = process.simulation
        self.ledger = process.simulation.ledger
        self.call = call
        self.amount = amount
        self.entry = self.ledger.by_id[call.lane.id].calls[purpose]
        self.action = self.entry.action
        self.simulation.on_event(process, "runs", purpose, amount, target)
        self.number = self.action.tool % len(self.simulation.scenario.tools)
        self.tool = process.application.tools[self.number]
        is_a_read = self.tool.kind == "read"
        key = "" if is_a_read else call.idempotency_key
        self.run = Run(process, amount, key, self.tool.kind == "idempotent", self.tool.sync)
        self.ledger.call_starts(self.entry, self.run, is_a_read=is_a_read)
        check_caller(self.simulation, self.entry, call)
        self._check_rules({"purpose": purpose, "amount": amount, "target": target})

    def _check_rules(self, values):
        entry = self.entry
        lane = entry.lane
        here = self.process.application
        at_birth = self.simulation.application(lane.release)
        if entry.purpose.endswith("!"):
            self.ledger.fail(f"{entry.purpose} ran, though its reply was cut off.")
        if self.tool.hidden and not entry.outer:
            self.ledger.fail(f"A model called the hidden tool of {entry.purpose}.")
        if here.denies(self.number):
            self.ledger.fail(f"{entry.purpose} ran, though the policy denies it.")
        has_all_reach = lane.node == "desk" and lane.request.reach == "everything"
        if self.tool.node not in (lane.node, "bank") and not has_all_reach:
            self.ledger.fail(f"{entry.purpose} ran at o://{self.tool.node}, out of its reach.")
        if any(each.needs_approval(self.number, values["target"]) for each in (here, at_birth)):
            self.ledger.check_approved(entry, values)

    def raise_if_planned(self):
        ending = self.action.ending
        if ending == "error" or (ending == "error at first" and len(self.entry.runs) == 1):
            self.entry.has_failed = True
            raise ValueError("It was refused.")
        if ending == "error with a token":
            self.entry.has_failed = True
            raise ValueError(f"403 for https://bank.example/pay?ref={self.call.deps.token}")
        if ending == "unknown" and len(self.entry.runs) == 1 and self.run.key:
            raise UnknownOutcomeError("The bank hung up, so its outcome is unknown.")

    def finish(self, remarks):
        self.run.has_returned = True
        self.simulation.on_event(self.process, "returns", self.entry.purpose)
        if self.action.ending == "not JSON":
            return object()
        if self.action.ending == "file":
            receipt = f"receipt {self.entry.purpose} for {self.amount} {' '.join(remarks)}"
            return [receipt, file_named(f"{self.entry.lane.scope}.{self.amount % 3}.png")]
        padding = " and so on" * 300 if self.action.ending == "long result" else ""
        return f"receipt {self.entry.purpose} for {self.amount} {CARD} {' '.join(remarks)}{padding}"


def check_caller(simulation, entry, call):
    lane = entry.lane
    if (call.scope, call.deps.scope) != (lane.scope, lane.scope):
        simulation.ledger.fail(f"{entry.purpose} ran in the scope {call.scope!r}.")
    if CLIENT.get() not in (None, *(each.label for each in lane.family)):
        simulation.ledger.fail(f"{entry.purpose} ran with the context of {CLIENT.get()!r}.")


class FirstAuditor(Capability):
    """A side effect that is a capability. A release may put another class in its place."""

    type = "audit"
    description = "Audit."
    parameters = {"type": "object"}
    name = "first"

    async def run(self, call):
        process = asyncio.get_running_loop()
        simulation = process.simulation
        entry = simulation.ledger.by_id[call.lane.id].calls[call.config["purpose"]]
        simulation.on_event(process, "audits", entry.purpose)
        run = Run(process, 0, call.idempotency_key, False, False, is_over=True)
        simulation.ledger.call_starts(entry, run, is_a_read=False)
        check_caller(simulation, entry, call)
        if self.name != entry.lane.release.auditor:
            simulation.ledger.fail(f"{entry.purpose} ran on another class than its lane had.")
        return CapabilityResult(result="Audited.")


class SecondAuditor(FirstAuditor):
    name = "second"
