"""The application's clients: they start, follow, continue and cancel lanes."""

import asyncio

from olane import LaneFailedError, OlaneError
from simulation.application import Verdict
from simulation.ledger import BROKEN_OFF
from simulation.people import may_pass
from simulation.scenario import pick

_LIMITS = {
    None: {},
    "tokens": {"token_budget": 300},
    "time": {"time_budget": 0.5},
    "cycles": {"max_cycles": 4},
}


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
        previous = None
        for number, job in enumerate((request.job, *request.follow_ups)):
            job = pick(self._simulation.scenario.jobs, job)
            lane = self._ledger.plan_lane(f"{self._name}-{number}", job, request.scope, request)
            if number == 0 and request.cancels_after is not None:
                self._simulation.in_background(self._cancel(lane))
            if request.has_id and request.repeats_after is not None:
                self._simulation.in_background(self._start(lane, previous, request.repeats_after))
            await self._start(lane, previous)
            if not await self._simulation.until_ended(lane):
                return
            previous = lane.id
            await asyncio.sleep(request.pause)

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
                may_retry = request.has_id and request.leaves_after is None
                if not (may_retry and may_pass(error)):
                    return None
            await asyncio.sleep(0.5)

    def _options(self, lane, previous):
        request = self._request
        options = {"id": lane.label} if request.has_id else {}
        if request.typed:
            options["output"] = Verdict
        if previous:
            return options | {"previous": previous, "reach": None}
        reach = asyncio.get_running_loop().application.reach(request.reach)
        return options | {"scope": lane.scope, "reach": reach} | _LIMITS[request.limit]

    async def _serve(self, host, lane, previous):
        style = self._request.style
        start = getattr(host.lanes, "submit" if style == "stream" else style)
        erasures = lane.erasures
        try:
            handle = await start(
                f"Do job <{lane.label}>", "o://desk", **self._options(lane, previous)
            )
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
            if event.type == "reply" and BROKEN_OFF in text:
                self._ledger.fail(f"The stream of {lane.label} kept the text of a broken reply.")

    async def _cancel(self, lane):
        await asyncio.sleep(self._request.cancels_after)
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
