"""Running one scenario."""

import asyncio
import contextvars
import gc
import logging
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from unittest import mock

from olane import Host
from olane._host import plugins
from simulation import ending
from simulation.application import Application
from simulation.chores import do_chore
from simulation.clients import Client
from simulation.cluster import Cluster
from simulation.disk import Disk
from simulation.ledger import BLOCKED, TOKEN, Ledger
from simulation.loop import Loop, Scheduler
from simulation.people import People
from simulation.scenario import Cleanup, Job, pick
from simulation.story import Story

_DEEPEST = 2
_MOST_LANES_THAT_ACT = 200  # many small scenarios find more than a few huge ones
_cached_entry_points = cache(entry_points)  # reading them would take most of a simulation's time


class Simulation:
    def __init__(self, scenario):
        self.scenario = scenario
        self.scheduler = Scheduler(scenario.luck)
        self.ledger = Ledger(self.scheduler)
        self.story = Story(self.scheduler)
        self.disk = Disk(self)
        self.cluster = Cluster(self)
        self.people = People(self)
        self.outages = []
        self.has_cleanups = any(isinstance(chore, Cleanup) for chore in scenario.chores)
        self.has_skipped_steps = any(
            release.inner_code == "skips a step" for release in scenario.releases
        )
        self.erased_scopes = set()
        self.schedules = set()  # their names and scopes
        self.is_trouble_over = asyncio.Event()
        self.has_a_lane_ended = asyncio.Event()
        self.last_activity = 0.0
        self.application = cache(lambda release: Application(scenario, release))
        self._outside = Loop(self.scheduler)  # where people, clients and trouble live
        self._tasks = set()
        self._events = 0
        self._armed = []  # pairs of an event's number and a future
        self._stored = {}  # the ids of lanes that may not have ended
        self._ends = {}  # futures, by the id of the lane whose end they wait for

    def run(self):
        """Returns the counts. Raises a `Violation`."""
        with _isolated(self):
            self.scheduler.run_until_done(self._outside.create_task(self._play()))
        return self.ledger.counts

    async def _play(self):
        scenario = self.scenario
        await self.cluster.start()
        for number, request in enumerate(scenario.requests):
            for copy in range(request.copies):
                self.in_background(Client(self, request, f"{request.scope}{number}.{copy}").talk())
        troubles = [self.cluster.strike(trouble) for trouble in scenario.troubles]
        chores = [do_chore(self, chore, number) for number, chore in enumerate(scenario.chores)]
        await asyncio.gather(*troubles, *chores)
        self.story.tell(None, "the trouble is over")
        self.is_trouble_over.set()
        self.last_activity = self.scheduler.time
        await ending.see_every_lane_end(self)
        async with Host(store=self.disk.data.connect(), only=(), adopt=False) as host:
            await ending.check_the_store(self, host)

    def in_background(self, work):
        """Something that a person or a client does. The simulation waits for it."""

        def done(task):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self.scheduler.crash(task.exception())

        task = self._outside.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(done)

    @property
    def is_busy(self):
        return bool(self._tasks)

    def is_down(self, what):
        for outage in self.outages:
            if outage.what == what and self.scheduler.chance(outage.share):
                return True
        return False

    @property
    def is_crowded(self):
        return len(self.ledger.lanes) > _MOST_LANES_THAT_ACT

    def plan_sub_lane(self, call, index, *, is_spawned_by_a_tool=False):
        parent = call.lane
        label = f"{call.purpose}+{index}"
        if label in parent.children:
            return parent.children[label]
        is_deep = len(parent.family) > _DEEPEST - (index > 0)
        job = pick(self.scenario.jobs, call.action.jobs[index])
        job = Job() if is_deep or self.is_crowded else job
        more = {"plays": label, "is_spawned_by_a_tool": is_spawned_by_a_tool}
        own_label = label
        if label in self.ledger.lanes:  # for a lane that this one is a fork of, or that was erased
            job = self.ledger.lanes[label].job
            own_label = f"{label}~{len(self.ledger.lanes)}"
        if earlier := parent.stored_child(label):
            more |= earlier.as_a_source()
        is_a_workflow = is_spawned_by_a_tool and job.flow is not None
        parent.children[label] = self.ledger.plan_lane(
            own_label,
            job,
            parent.scope,
            parent.request,
            parent=parent,
            started_by=call,
            is_a_workflow=is_a_workflow,
            **more,
        )
        return parent.children[label]

    def _plan_handoff(self, parent):
        job = Job() if self.is_crowded else pick(self.scenario.jobs, parent.job.hands_off)
        parent.children[parent.plays] = self.ledger.plan_lane(
            f"{parent.label}+h", job, parent.scope, parent.request, parent=parent, is_a_handoff=True
        )

    async def until_ended(self, lane):
        """False if the lane is not stored, or is no longer."""
        while lane.id and (info := self.disk.peek("info", lane.id)):
            if info.status.ended:
                return True
            await self._ends.setdefault(lane.id, self._outside.create_future())
        return False

    def unfinished_lanes(self):
        infos = [self.disk.peek("info", lane_id) for lane_id in self._stored]
        self._stored = {info.id: None for info in infos if info and not info.status.ended}
        return [info for info in infos if info and not info.status.ended]

    def on_power_lost(self):
        """A lane that a client waits for may be gone, and one that had ended may run again."""
        self._stored = dict.fromkeys(self.ledger.by_id)
        for lane_id, lane in self.ledger.by_id.items():
            lane.place.is_erased |= self.disk.peek("info", lane_id) is None
        while self._ends:
            self._ends.popitem()[1].set_result(None)

    # Events: each is a moment at which trouble can strike

    def on_event(self, *story):
        self.story.tell(*story)
        self._count_event()

    def _count_event(self):
        self.last_activity = self.scheduler.time
        self._events += 1
        for number, future in self._armed:
            if number <= self._events and not future.done():
                future.set_result(None)

    async def after_events(self, count):
        """Or after a second, if that many do not come."""
        if count:
            armed = self._events + count, self._outside.create_future()
            self._armed.append(armed)
            await asyncio.wait([armed[1]], timeout=1)
            self._armed.remove(armed)

    def on_write_sent(self, method, arguments):
        self._count_event()
        info = arguments[0].info if method == "append" else None
        if info and info.status == "waiting" and self.scheduler.chance(0.1):
            self.in_background(self.people.look_at(info.id))  # somebody happens to look just now

    def on_written(self, process, method, arguments):
        self._count_event()
        if method == "delete":
            for lane_id in arguments[0]:
                if lane_id in self.ledger.by_id and self.ledger.by_id[lane_id].id:
                    self._on_erased(self.ledger.by_id[lane_id])
        elif method == "append":
            self._on_appended(process, arguments[0])

    def _on_erased(self, lane):
        prunes = any(
            isinstance(each, Cleanup) and each.how != "erase" for each in self.scenario.chores
        )
        is_a_double = lane.schedule and not lane.has_run
        if not (prunes or is_a_double or lane.scope in self.erased_scopes):
            self.ledger.fail(f"{lane.label} was erased, and nobody asked for that.")
        if lane.id in self._ends:
            self._ends.pop(lane.id).set_result(None)
        self.ledger.lane_was_erased(lane)

    def _on_appended(self, process, batch):
        for _, block in batch.blocks:
            if TOKEN.encode() in block:
                self.ledger.fail(f"A secret was stored in lane {batch.lane}.")
            if BLOCKED.encode() in block and b"Do job" not in block:
                self.ledger.fail(f"A blocked reply was stored in lane {batch.lane}.")
        info = batch.info
        if batch.position == 0:
            self._stored[info.id] = None
            label = info.intent.partition("<")[2].partition(">")[0]
            parent = self.ledger.by_id.get(info.parent)
            if parent and label == parent.plays and parent.job.hands_off is not None:
                self._plan_handoff(parent)  # which a fork can make with no word from its model
            self.ledger.lane_was_stored(label, info.id, info.parent, info.node, process.release)
        if info and info.status == "waiting" and batch.blocks:
            self.in_background(self.people.look_at(info.id, self.scheduler.uniform(0, 0.1)))
        if info and info.status.ended:
            self.ledger.by_id[info.id].place.end = info.status
            self.has_a_lane_ended.set()
            if info.id in self._ends:
                self._ends.pop(info.id).set_result(None)


class _Log(logging.Handler):
    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def emit(self, record):
        message = record.getMessage()
        self._simulation.story.tell(None, "log:", message)
        self._simulation.ledger.check_text(message, "the log")


@contextmanager
def _isolated(simulation):
    """No collection runs meanwhile, since a host's weak references would make that show."""
    logger = logging.getLogger("olane")
    with (
        mock.patch.object(plugins, "entry_points", _cached_entry_points),
        mock.patch.object(logger, "handlers", [_Log(simulation)]),
        mock.patch.object(logger, "propagate", False),
    ):
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
