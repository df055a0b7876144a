"""What else an application does: it schedules, cleans up, and is asked for what is not its own."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from olane import OlaneError
from olane.plugins.retention import delete, erase_scope, prune
from olane.plugins.schedules import schedule, unschedule
from simulation.clients import insist
from simulation.scenario import Cleanup, Job, Request, Schedule, Snoop, pick


async def do_chore(simulation, chore, number):
    await asyncio.sleep(chore.at)
    match chore:
        case Cleanup(how="erase"):
            await asyncio.gather(*(_erase(simulation, chore.scope) for _ in range(1 + chore.twice)))
        case Cleanup():
            await asyncio.gather(*(_clean_up(simulation, chore) for _ in range(1 + chore.twice)))
        case Snoop():
            await _snoop(simulation, chore, number)
        case Schedule():
            await _schedule(simulation, chore, number)


async def _schedule(simulation, chore, number):
    """Both scopes use the same names."""
    name = f"job{number % 2}"
    if (name, chore.scope) in simulation.schedules:
        return
    simulation.schedules.add((name, chore.scope))
    job = pick(simulation.scenario.jobs, chore.job)
    label = f"{chore.scope}{number}-schedule"
    lane = simulation.ledger.plan_lane(label, job, chore.scope, Request(), is_a_schedule=True)
    intent = f"Do job <{label}>"
    every = timedelta(seconds=chore.every)

    async def add(host):
        await schedule(host, name, intent, "o://desk", every=every, scope=chore.scope)

    if refusal := await insist(simulation.cluster, add):
        simulation.ledger.fail(f"The schedule {name} of {chore.scope} was refused: {refusal}")
    simulation.in_background(_see_it_go_on(simulation, lane, name))


async def _see_it_go_on(simulation, lane, name):
    """Whatever happened to it, a schedule has another occurrence once the trouble is over."""
    await simulation.is_trouble_over.wait()
    if lane.scope not in simulation.erased_scopes:
        lane.occurred = asyncio.Event()
        await lane.occurred.wait()
    await insist(simulation.cluster, lambda host: unschedule(host, name, scope=lane.scope))
    lane.is_cancelled = True


def _any_lane(simulation):
    stored = [lane for lane in simulation.ledger.lanes.values() if lane.id]
    return simulation.scheduler.random.choice(stored) if stored else None


async def _clean_up(simulation, chore):
    """Each time just after a lane has ended, which is when its client comes back for more."""
    for _ in range(8):
        simulation.has_a_lane_ended.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(simulation.has_a_lane_ended.wait(), 0.3)
        lane_id = getattr(_any_lane(simulation), "id", None)
        with suppress(OlaneError, ConnectionError):
            if chore.how == "prune":
                await simulation.cluster.ask(lambda host: prune(host, timedelta(0)))
            elif lane_id:
                await simulation.cluster.ask(lambda host, ref=lane_id: delete(host, ref))


async def _erase(simulation, scope):
    """All that the scope had before must be gone, whatever its clients do meanwhile."""
    simulation.erased_scopes.add(scope)
    lanes = [lane for lane in simulation.ledger.lanes.values() if lane.scope == scope]
    before = [(lane, lane.erasures) for lane in lanes if lane.is_acknowledged]
    try:
        await simulation.cluster.ask(lambda host: erase_scope(host, scope))
    except (OlaneError, ConnectionError):
        return
    for lane, erasures in before:
        if lane.erasures == erasures:
            simulation.ledger.fail(f"{lane.label} is still stored after its scope was erased.")


async def _snoop(simulation, chore, number):
    if _any_lane(simulation) is None:
        await asyncio.sleep(0.5)
    victim = _any_lane(simulation)
    if victim is None:
        return
    ref = victim.id
    scope = "south" if victim.scope == "north" else "north"
    lane = simulation.ledger.plan_lane(f"{scope}{number}-snoop", Job(), scope, Request())

    async def snoop(host):
        if chore.how == "load":
            await host.lanes.load(ref, scope=scope)
        else:
            link = {
                "previous": {"previous": ref},
                "fork": {"previous": ref, "fork": True},
                "parent": {"parent_lane_id": ref},
            }[chore.how]
            await host.lanes.submit(f"Do job <{lane.label}>", "o://desk", scope=scope, **link)

    refusal = await insist(simulation.cluster, snoop)
    if f"No lane {ref!r}." != str(refusal):
        simulation.ledger.fail(f"{scope} named {victim.label} as {chore.how}, and got: {refusal}")
