"""What a tool or a workflow does through its `Call`, and the check of all that it gets back."""

import asyncio
from datetime import UTC, datetime

from olane import Call, OlaneError, UnknownOutcomeError, workflow
from olane.kit import now_ms
from simulation.files import check_file, check_has_files
from simulation.scenario import Ask, Flow, Now, Sleep, Spawn, Use, pick


@workflow(hidden=True)
async def job(label: str, call: Call) -> str:
    """A lane's whole job."""
    simulation = asyncio.get_running_loop().simulation
    ledger = simulation.ledger
    lane = ledger.by_id[call.lane.id]
    entry = ledger.plan_call(f"{label}/w", lane, lane.job.flow)
    simulation.on_event(asyncio.get_running_loop(), "enters", lane.label)
    ledger.lane_runs(lane, is_in_an_erased_scope=False)
    try:
        await Steps(entry, 1, call).take()
    except OlaneError:
        lane.has_raised = True
        raise
    return f"done <{label}>"


@workflow
async def flow(purpose: str, amount: int, call: Call) -> str:
    """Do several things."""
    simulation = asyncio.get_running_loop().simulation
    entry = simulation.ledger.by_id[call.lane.id].calls[purpose]
    simulation.on_event(asyncio.get_running_loop(), "enters", purpose)
    remarks = await Steps(entry, amount, call).take()
    return f"{purpose} is through {' '.join(remarks)}"


class Steps:
    def __init__(self, entry, amount, call, known=None):
        """`known` has all that this run of the code has been given so far, by call."""
        self._process = asyncio.get_running_loop()
        self._simulation = self._process.simulation
        self._ledger = self._simulation.ledger
        self._entry = entry
        self._action = entry.action
        self._amount = amount
        self._call = call
        self._known = {} if known is None else known
        self._is_a_workflow = isinstance(entry.action, Flow)
        # Code that skips a step may be given the time of another, since neither has a name.
        self._has_its_own_times = not self._simulation.has_skipped_steps

    async def take(self):
        steps = list(enumerate(self._action.steps))
        if self._process.release.inner_code == "skips a step":
            steps = steps[1:]
        manner = self._action.manner
        if manner == "side by side":
            await asyncio.gather(*(self._step(*each) for each in steps))
        elif manner == "swallowing":
            taking = (self._step(*each) for each in steps)
            outcomes = await asyncio.gather(*taking, return_exceptions=True)
            return ["swallowed" for each in outcomes if not isinstance(each, Exception | None)]
        elif manner == "with cleanup" and len(steps) > 1:
            await self._with_cleanup(steps[:-1], steps[-1])
        elif manner == "in a group":
            await self._in_a_group(steps)
        elif manner == "racing" and steps:
            await self._race(steps)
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

    async def _in_a_group(self, steps):
        try:
            async with asyncio.TaskGroup() as group:
                for each in steps:
                    group.create_task(self._step(*each))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _race(self, steps):
        tasks = [asyncio.create_task(self._step(*each)) for each in steps]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        winner = next(task for task in tasks if task in done)
        winner.result()
        self._learn(self._entry, f"step {tasks.index(winner)} won")

    def _learn(self, entry, outcome):
        if self._has_its_own_times and not self._process.was_cut_off:
            self._ledger.check_is_as_before(entry, outcome)
        self._known[entry] = outcome

    def _plan(self, index, action):
        outer = self._entry
        purpose = f"{outer.purpose}.{index}"
        if outer.purpose.endswith("/w"):
            purpose = f"{outer.lane.author_of_step(index)}/w.{index}"
        tools = self._simulation.scenario.tools
        is_safe = self._is_a_workflow or pick(tools, self._action.tool).kind != "effect"
        can_wait = outer.can_wait and is_safe
        return self._ledger.plan_call(purpose, outer.lane, action, outer, can_wait=can_wait)

    async def _step(self, index, action):
        entry = self._plan(index, action)
        entry.known_to_its_caller[self._process] = dict(self._known)
        key = f"step {index}" if not self._is_a_workflow and self._action.keyed else None
        amount = self._amount + index + 1000 * (self._process.release.inner_code == "other amounts")
        if self._is_a_workflow and isinstance(action, Flow) and action.is_inline:
            await Steps(entry, amount, self._call, self._known).take()
            return
        take = {
            Use: self._use,
            Flow: self._flow,
            Ask: self._ask,
            Now: self._now,
            Sleep: self._sleep,
            Spawn: self._spawn,
        }
        try:
            self._learn(entry, await take[type(action)](entry, amount, key))
        except UnknownOutcomeError:
            raise
        except OlaneError as error:
            entry.lane.has_met_an_error = True
            self._ledger.check_told(entry, amount, error.message, is_error=True)
            self._learn(entry, error.message)
            if self._is_a_workflow and not self._action.catches:
                raise

    async def _use(self, entry, amount, key):
        address, method, values = request_for(self._simulation.scenario, entry, amount)
        if entry.action.by_path:
            address, method = f"{address}/{method}/{values.pop('amount')}", None
        result = await self._call.use(address, method, values, key=key)
        if isinstance(result, list):
            result, file = result
            check_file(self._ledger, entry.lane, file)
        self._ledger.check_told(entry, amount, result, is_error=False)
        return result

    async def _flow(self, entry, amount, key):
        if key:
            values = {"purpose": entry.purpose, "amount": amount}
            result = await self._call.use(f"o://{entry.lane.node}", "flow", values, key=key)
        else:
            result = await self._call.tool(flow, entry.purpose, amount)
        self._ledger.check_told(entry, amount, result, is_error=False)
        return "through"

    async def _ask(self, entry, _amount, key):
        answer = await self._call.ask(f"What about {entry.purpose}", key=key)
        if answer not in entry.answers:
            self._ledger.fail(f"{entry.purpose} got an answer that nobody gave it: {answer}")
        return answer

    async def _now(self, entry, _amount, key):
        if entry.lane.request.has_files:
            files = await self._call.files()
            check_has_files(self._simulation.scenario, self._ledger, entry.lane, files)
        return await self._call.now(key=key)

    async def _sleep(self, entry, _amount, key):
        until = now_ms() + int(entry.action.seconds * 1000)
        entry.times.add(until)
        await self._call.wait_until(datetime.fromtimestamp(until / 1000, UTC), key=key)
        latest = self._simulation.scheduler.latest_ms()
        if self._has_its_own_times and latest < min(entry.times) - 1:
            self._ledger.fail(f"{entry.purpose} woke before its time.")

    async def _spawn(self, entry, _amount, key):
        child = self._simulation.plan_sub_lane(entry, 0, is_spawned_by_a_tool=True)
        node = "o://expert" if entry.action.node == "expert" else None
        options = workflow_options(child)
        lane = await self._call.spawn(f"Do job <{child.plays}>", node, key=key, **options)
        if lane.id not in (child.id, child.source and child.source.id):
            self._ledger.fail(f"{entry.purpose} was given another sub-lane: {lane.intent}")
        return lane.result


def workflow_options(lane):
    return {"workflow": "job", "params": {"label": lane.plays}} if lane.is_a_workflow else {}


def request_for(scenario, entry, amount):
    values = {"purpose": entry.purpose, "amount": amount}
    if isinstance(entry.action, Flow):
        return f"o://{entry.lane.node}", "flow", values
    number = entry.action.tool % len(scenario.tools)
    if entry.action.names_target:
        values["target"] = "test"
    return f"o://{pick(scenario.tools, number).node}", f"tool_{number}", values
