"""Forking victims, and killing each at a random moment of its work."""

import asyncio
import ctypes
import gc
import logging
import mmap
import os
import random
import signal
import time
import traceback
from collections import Counter

from victim import CLIENTS, Activity, Victim

_MEAN_STEPS = 30
_STALL_SECONDS = 60


def _shared(kind):
    return kind.from_buffer(mmap.mmap(-1, ctypes.sizeof(kind)))


class Killer:
    def __init__(self, store, ledger, plans, *, seed, victims):
        self._victim = Victim(store, ledger, plans)
        self._ledger = ledger
        self._victims = victims
        self._chance = random.Random(seed)
        self._jobs_made = _shared(ctypes.c_int)
        self._living = {}  # by process id, its activity and the step after which it dies
        self.counts = Counter()

    def run(self, kills):
        gc.freeze()  # or each victim would copy the pages that its collector visits
        try:
            self._kill(kills)
        finally:
            for pid in list(self._living):
                self._end(pid)

    def finish(self):
        """Let one process that nobody kills see the open jobs through."""
        pid = self._fork(self._open_job)
        activity, _ = self._living[pid]
        steps = activity.steps
        deadline = time.monotonic() + _STALL_SECONDS
        while not os.waitpid(pid, os.WNOHANG)[0]:
            time.sleep(0.05)
            if activity.steps != steps:
                steps = activity.steps
                deadline = time.monotonic() + _STALL_SECONDS
            elif time.monotonic() > deadline:
                self._ledger.report(f"These jobs never end: {self._ledger.open_jobs()}")
                self._end(pid)
                return

    def _kill(self, kills):
        deadline = time.monotonic() + _STALL_SECONDS
        while self.counts["kills"] < kills and not self._ledger.problems():
            while len(self._living) < min(self._victims, kills - self.counts["kills"]):
                self._fork(self._any_job)
            while not (pid := self._doomed()):
                time.sleep(0.002)
                if time.monotonic() > deadline:
                    self._ledger.report(f"No victim got anywhere for {_STALL_SECONDS} s.")
                    return
            self._count(self._end(pid))
            deadline = time.monotonic() + _STALL_SECONDS

    def _doomed(self):
        for pid, (activity, last_step) in self._living.items():
            if activity.steps >= last_step and not activity.is_spared:
                return pid
        return None

    def _end(self, pid):
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status != -signal.SIGKILL:
            self._ledger.report(f"A victim ended by itself, with status {status}.")
        return self._living.pop(pid)[0]

    def _count(self, activity):
        self.counts["kills"] += 1
        self.counts["in a tool"] += activity.tools > 0
        self.counts["in a write"] += activity.writes > 0
        self.counts["in a model call"] += activity.model_calls > 0
        self.counts["in work"] += bool(activity.tools or activity.writes or activity.model_calls)

    def _fork(self, next_job):
        activity = _shared(Activity)
        seed = self._chance.random()
        last_step = 1 + self._chance.expovariate(1 / _MEAN_STEPS)
        if (pid := os.fork()) == 0:
            self._be_a_victim(next_job, activity, seed)
        self._living[pid] = activity, last_step
        return pid

    def _be_a_victim(self, next_job, activity, seed):
        try:
            handler = logging.Handler(logging.WARNING)
            handler.emit = lambda record: self._ledger.report(handler.format(record))
            logging.getLogger().addHandler(handler)
            asyncio.run(self._victim.work(next_job, activity, seed))
        except Exception:
            self._ledger.report(traceback.format_exc())
        finally:
            os._exit(0)

    def _any_job(self, chance):
        jobs = self._ledger.open_jobs()
        if len(jobs) >= 2 * CLIENTS * self._victims:
            return chance.choice(jobs)
        self._jobs_made.value += 1  # two victims may get one number, and then race for that job
        job = f"job-{self._jobs_made.value}"
        self._ledger.open_job(job)
        return job

    def _open_job(self, chance):
        jobs = self._ledger.open_jobs()
        return chance.choice(jobs) if jobs else None
