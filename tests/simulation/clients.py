"""The application's clients: they start, follow, continue, fork and cancel lanes."""

import asyncio
import re

from attrs import evolve

from olane import LaneFailedError, OlaneError
from simulation.application import Verdict
from simulation.files import files_of_an_intent
from simulation.ledger import BLOCKED, BROKEN_OFF, TROUBLE
from simulation.money import BUDGET
from simulation.people import may_pass
from simulation.scenario import Flow, Job, pick
from simulation.steps import workflow_options

_LIMITS = {
    None: {},
    "tokens": {"token_budget": 300},
    "dollars": {"cost_budget": BUDGET},
    "time": {"time_budget": 0.5},
    "cycles": {"max_cycles": 4},
}
_FAIR_REFUSAL = re.compile(
    f"{TROUBLE}|cannot decide|cannot resume here|cannot go on|cannot be followed here"
    "|No lane|was deleted|has been erased|is taken|Only a lane that ended"  # after a delete
    "|never had its turn|no step|cancel it first|was cut off"  # of a fork
)
_CLIENT_TOOL = {"name": "locate", "parameters": {"type": "object"}}


class Client:
    """One conversation: a request, and its follow-ups."""

    def __init__(self, simulation, request, name):
        self._simulation = simulation
        self._cluster = simulation.cluster
        self._ledger = simulation.ledger
        self._request = request
        self._name = name

    async def talk(self):
        request = self._request
        await asyncio.sleep(request.at + self._simulation.scheduler.uniform(0, 0.05))
        jobs = [pick(self._simulation.scenario.jobs, n) for n in (request.job, *request.follow_ups)]
        if (
            request.thread is not None and request.is_patient and self._name.endswith(".0")
        ):  # one long talk is enough
            jobs[1:1] = [Job()] * request.small_talk
        previous = None
        for number, job in enumerate(jobs):
            lane = self._plan(number, job, previous, len(jobs))
            is_chosen = lane.is_poisoned or number == request.cancelled % len(jobs)
            if is_chosen and request.cancels_after is not None:
                self._simulation.in_background(self._cancel(lane, request.cancels_after))
            if number == request.forked % len(jobs) and request.forks:
                self._simulation.in_background(self._fork(lane))
            previous_id = previous and previous.id
            if request.has_id and request.repeats_after is not None:
                self._simulation.in_background(
                    self._start(lane, previous_id, request.repeats_after)
                )
            if lane.thread and not request.is_patient:
                self._simulation.in_background(self._start(lane, None))
            else:
                await self._start(lane, previous_id)
                if not await self._simulation.until_ended(lane):
                    return
            previous = None if lane.thread else evolve(lane)
            await asyncio.sleep(request.pause if job != Job() else min(request.pause, 0.1))

    def _plan(self, number, job, previous, count):
        request = self._request
        thread = None if request.thread is None else f"chat{request.thread}"
        is_a_workflow = job.flow is not None and not thread
        is_poisoned = request.poisons is not None and number == request.poisons % count
        return self._ledger.plan_lane(
            f"{self._name}-{number}",
            job,
            request.scope,
            request,
            thread=thread,
            continues=previous and previous.place,
            is_a_workflow=is_a_workflow,
            is_poisoned=is_poisoned and not is_a_workflow,
        )

    async def _fork(self, source):
        for fork in self._request.forks:
            await asyncio.sleep(0.05 if fork.after is None else fork.after)
            if fork.after is None or source.is_a_workflow:
                if fork.after is not None:
                    await self._cancel(source, 0)
                await self._simulation.until_ended(source)
            if source.id is None:
                return
            lane = self._plan_fork(source, fork)
            self._simulation.in_background(self._start(lane, source.id))
            source = lane

    def _plan_fork(self, source, fork):
        same = f"{source.label}f", source.job, source.scope, source.request
        if fork.edits and source.thread:
            return self._ledger.plan_lane(*same, thread=source.thread, replaces=evolve(source))
        has_steps = not source.is_a_workflow or self._has_countable_steps(source.job.flow)
        return self._ledger.plan_lane(
            *same,
            thread=source.thread if fork.regenerates else None,
            is_a_workflow=source.is_a_workflow,
            is_poisoned=source.is_poisoned,
            fork_step=fork.step if has_steps else None,
            **source.as_a_source(),
        )

    def _has_countable_steps(self, flow):
        """Whether each of a workflow's own steps is one call, in an order that is known."""
        has_parts = any(isinstance(step, Flow) and step.is_inline for step in flow.steps)
        return flow.manner == "in order" and not (has_parts or self._simulation.has_skipped_steps)

    async def _start(self, lane, previous, delay=0):
        """With an id it is safe to send again."""
        request = self._request
        await asyncio.sleep(delay)
        while True:
            process = await self._cluster.any_host()
            task, reply = process.request(
                lambda host: self._serve(host, lane, previous), lane.label
            )
            if request.leaves_after is not None:
                lane.may_be_cancelled = True
                process.call_later(request.leaves_after, task.cancel)
            try:
                return await reply
            except (OlaneError, ConnectionError) as error:
                self._simulation.story.tell(process, lane.label, "raised", error)
                if not (may_pass(error) or _FAIR_REFUSAL.search(str(error))):
                    self._ledger.fail(f"{lane.label} was refused: {error}")
                may_retry = request.has_id and request.leaves_after is None
                if not (may_retry and may_pass(error)):
                    return None
            await asyncio.sleep(0.5)

    def _options(self, lane, previous):
        request = self._request
        options = {"id": lane.label} if request.has_id or lane.source else {}
        if request.typed and not lane.is_a_workflow:
            options["output"] = Verdict
        if lane.thread:
            options["thread"] = lane.thread
        if lane.source:
            return options
        options |= workflow_options(lane)
        if request.has_files:
            options["files"] = files_of_an_intent(self._simulation.scenario, lane)
        if request.has_a_client_tool and not lane.is_a_workflow:
            options["client_tools"] = [_CLIENT_TOOL]
        if lane.replaces:
            options["replaces"] = previous
        elif previous:
            return options | {"previous": previous, "reach": None}
        reach = asyncio.get_running_loop().application.reach(request.reach)
        return options | {"scope": lane.scope, "reach": reach} | _LIMITS[request.limit]

    async def _send(self, host, lane, previous):
        style = self._request.style
        options = self._options(lane, previous)
        if earlier := lane.source or lane.replaces:
            source = await host.lanes.load(previous, scope=lane.scope)
            if earlier.place.is_erased:
                raise OlaneError("Its source has been erased, and this may be another.")
        if lane.source:
            if style == "run":
                return await source.fork(lane.fork_step, **options)
            options |= {"previous": source, "fork": lane.fork_step or True}
        start = getattr(host.lanes, "submit" if style == "stream" else style)
        intent = f"Do job <{lane.plays}> {BLOCKED if lane.is_poisoned else ''}"
        return await start(intent, "o://desk", **options)

    async def _serve(self, host, lane, previous):
        style = self._request.style
        erasures = lane.erasures
        try:
            handle = await self._send(host, lane, previous)
        except LaneFailedError as error:
            handle = error.lane
        self._simulation.story.tell(None, lane.label, "is acknowledged as", handle.status)
        if erasures == lane.erasures:
            lane.is_acknowledged = True
        if style == "stream":
            await self._read_stream(lane, handle)
        if erasures != lane.erasures:
            return  # it may be holding a lane that is no more
        if handle.status.ended and style in ("run", "stream"):
            self._ledger.check_outcome(lane, handle.status, handle.as_json()["result"])
        for wait in handle.waiting_on:
            self._simulation.people.see(handle.id, handle.id, wait)

    async def _read_stream(self, lane, handle):
        position = 0
        text = ""
        async for event in handle:
            if event.position not in (None, position + 1):
                self._ledger.fail(f"The stream of {lane.label} skipped or repeated a record.")
            position = event.position or position
            if event.type == "delta":
                text = "" if event.data.reset else text + event.data.text
            if BLOCKED in text:
                self._ledger.fail(f"The stream of {lane.label} had text that a guardrail blocks.")
            if event.type == "reply" and BROKEN_OFF in text:
                self._ledger.fail(f"The stream of {lane.label} kept the text of a broken reply.")

    async def _cancel(self, lane, delay):
        await asyncio.sleep(delay)
        lane.may_be_cancelled = True

        async def cancel(host):
            erasures = lane.erasures
            await (await host.lanes.load(lane.id)).cancel()
            self._simulation.story.tell(None, lane.label, "cancel is acknowledged")
            if erasures == lane.erasures:
                lane.is_cancelled = True
            self._ledger.counts["cancels"] += 1

        copies = 2 if self._simulation.scheduler.chance(0.3) else 1
        if lane.id:
            await asyncio.gather(*(insist(self._cluster, cancel) for _ in range(copies)))


async def insist(cluster, handler):
    """Send a request until it is served or refused. Returns the refusal, if there is one."""
    while True:
        try:
            await cluster.ask(handler)
            return None
        except (OlaneError, ConnectionError) as error:
            if not may_pass(error) or "No lane" in str(error) or "is running" in str(error):
                return error
        await asyncio.sleep(0.5)
