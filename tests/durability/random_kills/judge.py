"""The verdict. The ledger says what happened, and the store must have what it acknowledged."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

from victim import receipt

from olane import Host, OlaneError
from olane.plugins.archive import verify
from olane.plugins.stores.sqlite import file_of


class Judge:
    def __init__(self, ledger, plans):
        self._ledger = ledger
        self._plans = plans
        self.counts = Counter()
        self.faults = defaultdict(list)

    async def examine(self, store):
        self.faults["other"] += self._ledger.problems()
        async with Host(store=store, adopt=False) as host:
            for job in self._ledger.jobs():
                entries = self._ledger.entries(job)
                self._check_effects(job, entries)
                try:
                    await self._check_acknowledgements(host, entries)
                except OlaneError as error:
                    self.faults["lost"].append(error.message)
            await self._check_lanes(host)
        if store.startswith("sqlite:"):
            with closing(sqlite3.connect(file_of(store))) as db:
                damage = [row for (row,) in db.execute("PRAGMA integrity_check") if row != "ok"]
            self.faults["other"] += damage

    def _check_effects(self, job, entries):
        lanes = self._plans.conversation(job)
        planned = {name: tool for lane in lanes for tool, name in self._plans.effects(lane)}
        approved = set()
        keys = defaultdict(list)
        for kind, name, detail in entries:
            if kind == "approving":
                approved.add(name)
            elif kind == "effect":
                keys[name].append(detail)
                if name not in planned or (planned[name] == "refund" and name not in approved):
                    self.faults["unapproved"].append(name)
        for name, tool in planned.items():
            times = len(set(keys[name])) if tool == "charge" else len(keys[name])
            if times != 1:
                self.faults["repeated" if times else "lost"].append(f"{name} ran {times} times")
            self.counts["idempotent reruns"] += len(keys[name]) - times
        self.counts["effects"] += len(planned)
        self.counts.update(kind for kind, _, _ in set(entries))

    async def _check_acknowledgements(self, host, entries):
        ids = {name: lane_id for kind, name, lane_id in entries if kind == "started"}
        for kind, name, detail in set(entries):
            if kind == "started":
                await host.lanes.info(detail)
            elif kind == "answered":
                lane_id, wait_id = detail.split()
                if wait_id not in {signal.id for signal in await host.store.signals(lane_id)}:
                    self.faults["lost"].append(f"the answer {detail}")
            elif kind == "ended":
                await verify(host, ids[name])
                lane = await host.lanes.load(ids[name])
                if lane.cid != detail:
                    self.faults["lost"].append(f"the end of {name}")
                for _, effect in self._plans.effects(name):
                    if receipt(effect) not in (lane.result or ""):
                        self.faults["lost"].append(f"the result of {effect}")

    async def _check_lanes(self, host):
        for info in await host.lanes.list(limit=None):
            self.counts["lanes"] += 1
            self.counts["sub-lanes"] += info.parent is not None
            self.counts["follow-ups"] += info.previous is not None
            if info.status != "completed":
                lane = await host.lanes.load(info.id)
                self.faults["lost"].append(f"{lane}: {lane.error or lane.blocked}")
