"""Once the trouble has stopped: every lane must end, and for a reason that its job gave it."""

import asyncio
from collections import Counter
from contextlib import suppress

from olane import OlaneError
from olane.kit import LaneQuery
from simulation import money
from simulation.application import Verdict
from simulation.clients import insist
from simulation.conversations import Marks
from simulation.files import check_has_files
from simulation.journals import check_is_lawful

# A host tries a lane again at most 30 s after its store failed. A clock can be a minute behind.
_PATIENCE_SECONDS = 130
_QUIET_SECONDS = 1.5
_LONGEST_SECONDS = 5000


async def see_every_lane_end(simulation):
    """As an operator would, it starts each release, lets time pass and supplies what is missing."""
    scheduler = simulation.scheduler
    cluster = simulation.cluster
    for release in dict.fromkeys(simulation.scenario.releases):
        if all(process.release != release for process in cluster.serving):
            await cluster.add(release)
    deadline = scheduler.time + _LONGEST_SECONDS
    helped = set()
    while simulation.is_busy or simulation.unfinished_lanes():
        await asyncio.sleep(1)
        quiet = scheduler.time - simulation.last_activity
        if quiet > _QUIET_SECONDS and await _help(simulation, helped, quiet):
            simulation.last_activity = scheduler.time
        elif quiet > _PATIENCE_SECONDS or scheduler.time > deadline:
            stuck = [
                (info.id, str(info.status), info.blocked) for info in simulation.unfinished_lanes()
            ]
            simulation.ledger.fail(
                f"The trouble is over, and these neither end nor say why: {stuck}"
            )


async def _help(simulation, helped, quiet):
    """Do one thing that a lane's stated reason asks for. False if there is none."""
    scheduler = simulation.scheduler
    unfinished = simulation.unfinished_lanes()
    for info in unfinished:
        # Twice, since a person gives a host that knows an outcome time to store it.
        look = info.id, info.cid, quiet > 20
        if info.status == "waiting" and look not in helped:
            helped.add(look)
            simulation.in_background(simulation.people.look_at(info.id))
    for info in unfinished:
        schedule = simulation.ledger.by_id[info.id].schedule
        if info.held and schedule and schedule.is_cancelled:
            await _cancel(simulation, info)  # its host died as the schedule was being removed
            return True
        attempt = info.id, info.created, info.cycles, info.blocked
        if info.blocked and attempt not in helped:
            helped.add(attempt)
            if await _unblock(simulation, info):
                return True
    # Last, since a turn that waits for a blocked one always has a time at which it looks again.
    now = scheduler.now_ms()
    if times := [info.due for info in unfinished if info.due and info.due > now + 2000]:
        scheduler.clock_error += (min(times) - now) / 1000
    return bool(times)


async def _unblock(simulation, info):
    simulation.ledger.counts["blocked"] += 1
    lane = simulation.ledger.by_id[info.id]
    if (
        lane.request.typed
        and not (lane.parent or lane.is_a_workflow)
        and "recorded" not in info.blocked
    ):
        for process in simulation.cluster.serving:
            with suppress(OlaneError):
                await process.request(lambda host: host.lanes.take_over(info.id, output=Verdict))[1]
                return True
    # A lane may have come to need a tool of each of two releases, and then neither can finish it.
    releases = simulation.scenario.releases
    if len({(each.inner_code, each.drops, each.lacks == "bank") for each in releases}) > 1:
        lane.may_be_cancelled = True
        await _cancel(simulation, info)
        return True
    return False


async def _cancel(simulation, info):
    async def cancel(host):
        await (await host.lanes.load(info.id)).cancel()

    await insist(simulation.cluster, cancel)


async def check_the_store(simulation, host):
    """Read every lane afresh, as a new client would. That checks its hashes too."""
    ledger = simulation.ledger
    infos = simulation.disk.peek("lanes", LaneQuery())
    ids = {info.id for info in infos}
    refs = ids | {info.cid for info in infos}
    live = {
        lane.cid: lane
        for process in simulation.cluster.serving
        for lane in process.host.lanes.lanes
    }
    for lane in ledger.lanes.values():
        if lane.is_acknowledged and lane.id not in ids:
            ledger.fail(f"{lane.label} was acknowledged, and is lost.")
    recorded = Counter()
    for info in infos:
        lane = ledger.by_id[info.id]
        if not refs.issuperset(filter(None, (info.previous, info.parent))):
            ledger.fail(f"{lane.label} is stored without the lane that it continues or is part of.")
        stored = await host.lanes.replay(info.id, scope=lane.scope)
        ledger.check_outcome(lane, stored.status, stored.as_json()["result"])
        ledger.counts[str(stored.status)] += 1
        await check_is_lawful(stored, live.get(info.cid), ledger.fail)
        recorded += await money.check_lane(simulation, lane, stored)
        check_has_files(simulation.scenario, ledger, lane, await stored.files())
        if not _may_end_so(simulation, lane, stored):
            ledger.fail(f"{lane.label} is {stored.status} for no reason of its own: {stored.error}")
    await _check_threads(ledger, host)
    await money.check_totals(simulation, host, recorded)


async def _check_threads(ledger, host):
    for (scope, name), places in ledger.threads.items():
        last = next((place for place in reversed(places) if not place.is_erased), None)
        marks = Marks.of_messages(await host.lanes.messages(name, scope=scope))
        if not marks.end_with(last):
            ledger.fail(f"The thread {name} of {scope} has other messages than it had: {marks}")


def _may_end_so(simulation, lane, stored):
    if stored.status == "completed":
        return True
    if stored.status == "cancelled":
        if lane.scope in simulation.erased_scopes:
            return True
        if any(each.may_be_cancelled for each in lane.family) or lane.is_spawned_by_a_tool:
            return True
        if lane.family[-1].place.has_a_later_turn and (lane.calls or lane.children):
            return True  # it was written past
        if lane.schedule:
            return not lane.has_run
        if lane.parent and lane.request.limit == "time":
            return True  # the host on which its parent ran out of time may not have stored that
        return lane.parent and simulation.disk.peek("info", lane.parent.id).status != "completed"
    if lane.is_a_workflow and stored.state.last_status.reason == "error":
        return lane.has_raised
    specialist = lane.children.get(lane.plays)
    if specialist and specialist.id and specialist.place.end != "completed":
        return True  # for the reason of that lane, which is judged too
    return {
        "guardrail": lane.is_poisoned or lane.job.is_rude,
        "refused": any(turn.flaw == "refused" for turn in lane.job.turns),
        "budget": lane.request.limit in ("tokens", "dollars", "time"),
        "max_cycles": lane.request.limit == "cycles",
        "crashes": simulation.cluster.deaths >= 5,
    }.get(stored.state.last_status.reason, False)
