"""The application's tools. Each does what its call's plan says, and enters that in the ledger."""

import asyncio
import contextvars
from datetime import UTC, datetime

from olane import Call, Capability, CapabilityResult, OlaneError, UnknownOutcomeError
from olane.kit import now_ms
from simulation.ledger import CARD, Run
from simulation.loop import Blocked
from simulation.scenario import Ask, Sleep, Spawn, Use, pick

# Each request sets it, as a web framework sets its current user.
CLIENT = contextvars.ContextVar("client", default=None)


async def async_tool(purpose: str, amount: int, call: Call, target: str = "production") -> str:
    """Do something."""
    work = ToolRun(purpose, amount, target, call)
    try:
        await asyncio.sleep(work.action.seconds)
        work.raise_if_planned()
        return work.finish(await work.take_steps())
    finally:
        work.run.is_over = True


def sync_tool(purpose: str, amount: int, call: Call, target: str = "production") -> str:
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
        self.entry = self.ledger.calls[purpose]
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
        if ending == "error":
            raise ValueError("It was refused.")
        if ending == "error with a token":
            raise ValueError(f"403 for https://bank.example/pay?ref={self.call.deps.token}")
        if ending == "unknown" and len(self.entry.runs) == 1 and self.run.key:
            raise UnknownOutcomeError("The bank hung up, so its outcome is unknown.")

    def finish(self, remarks):
        self.run.has_returned = True
        self.simulation.on_event(self.process, "returns", self.entry.purpose)
        if self.action.ending == "not JSON":
            return object()
        padding = " and so on" * 300 if self.action.ending == "long result" else ""
        return f"receipt {self.entry.purpose} for {self.amount} {CARD} {' '.join(remarks)}{padding}"

    async def take_steps(self):
        steps = list(enumerate(self.action.steps))
        if self.process.release.inner_code == "skips a step":
            steps = steps[1:]
        manner = self.action.manner
        if manner == "side by side":
            await asyncio.gather(*(self._step(*each) for each in steps))
        elif manner == "swallowing":
            taking = (self._step(*each) for each in steps)
            outcomes = await asyncio.gather(*taking, return_exceptions=True)
            return ["swallowed" for each in outcomes if not isinstance(each, Exception | None)]
        elif manner == "with cleanup" and len(steps) > 1:
            await self._with_cleanup(steps[:-1], steps[-1])
        else:
            for each in steps:
                await self._step(*each)
        return []

    async def _with_cleanup(self, steps, cleanup):
        try:
            for each in steps:
                await self._step(*each)
        finally:
            await self._step(*cleanup)

    async def _step(self, index, action):
        base = self.simulation.scenario.tools[self.number]
        entry = self.ledger.plan_call(
            f"{self.entry.purpose}.{index}",
            self.entry.lane,
            action,
            self.entry,
            can_wait=self.entry.can_wait and base.kind != "effect",
        )
        key = f"step {index}" if self.action.keyed else None
        amount = self.amount + index + 1000 * (self.process.release.inner_code == "other amounts")
        take = {Use: self._use, Ask: self._ask, Sleep: self._sleep, Spawn: self._spawn}
        try:
            await take[type(action)](entry, amount, key)
        except UnknownOutcomeError:
            raise
        except OlaneError as error:
            self.ledger.check_told(entry, amount, error.message, is_error=True)

    async def _use(self, entry, amount, key):
        address, method, values = request_for(self.simulation.scenario, entry, amount)
        if entry.action.by_path:
            address, method = f"{address}/{method}/{values.pop('amount')}", None
        result = await self.call.use(address, method, values, key=key)
        self.ledger.check_told(entry, amount, result, is_error=False)

    async def _ask(self, entry, _amount, key):
        answer = await self.call.ask(f"What about {entry.purpose}", key=key)
        if answer not in entry.answers:
            self.ledger.fail(f"{entry.purpose} got an answer that nobody gave it: {answer}")

    async def _sleep(self, entry, _amount, key):
        until = now_ms() + int(entry.action.seconds * 1000)
        entry.times.add(until)
        await self.call.wait_until(datetime.fromtimestamp(until / 1000, UTC), key=key)
        # Code that skips a step may be given the time of another sleep, which has no name.
        releases = self.simulation.scenario.releases
        has_its_own_time = all(each.inner_code != "skips a step" for each in releases)
        if has_its_own_time and now_ms() < min(entry.times) - 1:
            self.ledger.fail(f"{entry.purpose} woke before its time.")

    async def _spawn(self, entry, _amount, key):
        child = self.simulation.plan_sub_lane(entry, 0, is_spawned_by_a_tool=True)
        node = "o://expert" if entry.action.node == "expert" else None
        lane = await self.call.spawn(f"Do job <{child.label}>", node, key=key)
        if lane.id != child.id:
            self.ledger.fail(f"{entry.purpose} was given another sub-lane: {lane.intent}")


def request_for(scenario, entry, amount):
    number = entry.action.tool % len(scenario.tools)
    values = {"purpose": entry.purpose, "amount": amount}
    if entry.action.names_target:
        values["target"] = "test"
    return f"o://{pick(scenario.tools, number).node}", f"tool_{number}", values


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
        entry = simulation.ledger.calls[call.config["purpose"]]
        simulation.on_event(process, "audits", entry.purpose)
        run = Run(process, 0, call.idempotency_key, False, False, is_over=True)
        simulation.ledger.call_starts(entry, run, is_a_read=False)
        check_caller(simulation, entry, call)
        if self.name != entry.lane.release.auditor:
            simulation.ledger.fail(f"{entry.purpose} ran on another class than its lane had.")
        return CapabilityResult(result="Audited.")


class SecondAuditor(FirstAuditor):
    name = "second"
