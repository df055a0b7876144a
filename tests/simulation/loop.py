"""Event loops in virtual time: one for each simulated process, under one scheduler.

A loop of its own lets a process be frozen, or die without running its `finally` blocks.
"""

import asyncio
import concurrent.futures
import contextvars
import heapq
import itertools
import random
import traceback
import uuid
from collections import deque

from olane._values import world

_START_MS = 1_893_456_000_000  # 2030-01-01
_MOST_CALLBACKS_AT_ONE_TIME = 200_000


class Violation(AssertionError):
    """Olane did something that it promises not to do."""


class Callback:
    __slots__ = ("arguments", "context", "function", "loop")

    def __init__(self, loop, function, arguments, context):
        self.loop = loop
        self.function = function
        self.arguments = arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.arguments = None


class Task(asyncio.Task):
    """Hashed by its number and not its address, so that a set of tasks has one order."""

    def __init__(self, coroutine, loop, name, context):
        self.number = next(loop.scheduler.numbers)
        super().__init__(coroutine, loop=loop, name=name, context=context)

    def __hash__(self):
        return self.number


class Scheduler(world.World):
    """Time, chance and threads. It stands in for the real world while it runs."""

    def __init__(self, luck):
        self.random = random.Random(luck)
        self.numbers = itertools.count()
        self.time = 0.0
        self.clock_error = 0.0  # how far the time of day has been moved, in seconds
        self._latest_ms = 0
        self.timers = []
        self.loops = []
        self.ready_loops = []
        self.tasks = set()  # the unfinished ones, so that none is collected half way
        self.violation = None
        self.is_over = False

    def now_ms(self):
        now = _START_MS + int((self.time + self.clock_error) * 1000)
        self._latest_ms = max(self._latest_ms, now)
        return now

    def latest_ms(self):
        """The latest time of day that anyone has read, since the clock can go back."""
        return self._latest_ms

    def new_id(self):
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def uniform(self, low, high):
        return self.random.uniform(low, high)

    def thread_pool(self):
        return Threads()

    def chance(self, probability):
        return self.random.random() < probability

    def fail(self, message):
        """Raising here would only be caught by the code that is on trial."""
        if not (self.violation or self.is_over):
            self.violation = Violation(message)

    def crash(self, error):
        self.fail("".join(traceback.format_exception(error)))

    def run_until_done(self, task):
        """Raises the first violation."""
        real_world = world.current
        world.current = self
        try:
            self._run(task)
            if task.done() and task.exception():
                self.crash(task.exception())
        finally:
            self._cancel_all_tasks()
            asyncio._set_running_loop(None)
            world.current = real_world
        if self.violation:
            raise self.violation

    def _run(self, task):
        ready_loops = self.ready_loops
        callbacks = 0
        while not (task.done() or self.violation):
            if ready_loops:
                callbacks += ready_loops.pop(0).run_ready_callbacks()
                if callbacks > _MOST_CALLBACKS_AT_ONE_TIME:
                    self.fail("A process spins: it keeps running, and no time passes.")
                continue
            when, _, timer = heapq.heappop(self.timers)
            if timer.function:
                if when > self.time:
                    self.time = when
                    callbacks = 0
                timer.loop.make_ready(timer)

    def _cancel_all_tasks(self):
        """Those of dead processes too. What they do now is of no account."""
        self.is_over = True
        for loop in self.loops:
            loop.thaw()
        for _ in range(20):  # each `finally` that awaits needs one more
            for task in list(self.tasks):
                task.cancel()
            while self.ready_loops:
                self.ready_loops.pop(0).run_ready_callbacks()


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.is_alive = True
        self._is_frozen = False
        self._ready = deque()
        self._is_queued = False
        scheduler.loops.append(self)

    def freeze(self):
        self._is_frozen = True

    def thaw(self):
        if self.is_alive or self.scheduler.is_over:
            self._is_frozen = False
            self._queue()

    def die(self):
        self.is_alive = False
        self.freeze()

    def make_ready(self, callback):
        self._ready.append(callback)
        if not self._is_queued:
            self._queue()

    def _queue(self):
        if self._ready and not (self._is_queued or self._is_frozen):
            self._is_queued = True
            self.scheduler.ready_loops.append(self)

    def run_ready_callbacks(self):
        """One turn of the loop. Returns how many there were."""
        asyncio._set_running_loop(self)
        ready = self._ready
        count = 0 if self._is_frozen else len(ready)
        for _ in range(count):
            callback = ready.popleft()
            if callback.function:
                try:
                    callback.context.run(callback.function, *callback.arguments)
                except Exception as error:
                    self.scheduler.crash(error)
        self._is_queued = False
        if ready:
            self._queue()
        return count

    # What asyncio needs of a loop

    def time(self):
        return self.scheduler.time

    def call_soon(self, function, *arguments, context=None):
        callback = Callback(self, function, arguments, context)
        self.make_ready(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *arguments, context=None):
        # Never no time at all, or a sleep that rounds down to nothing could spin.
        when = self.scheduler.time + max(delay, 1e-6)
        return self.call_at(when, function, *arguments, context=context)

    def call_at(self, when, function, *arguments, context=None):
        callback = Callback(self, function, arguments, context)
        scheduler = self.scheduler
        heapq.heappush(scheduler.timers, (when, next(scheduler.numbers), callback))
        return callback

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None, **_):
        task = Task(coroutine, self, name, context)
        self.scheduler.tasks.add(task)
        task.add_done_callback(self.scheduler.tasks.discard)
        return task

    def run_in_executor(self, _executor, function, *arguments):
        return asyncio.wrap_future(Threads().submit(function, *arguments))

    def call_exception_handler(self, context):
        if not self.scheduler.is_over:
            self.scheduler.crash(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def is_running(self):
        return True


def settle(future, value, error):
    """Unless whoever waited for it has gone."""
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(value)


class Blocked:
    """What a function on a thread returns, to have its value delivered only after a while."""

    def __init__(self, seconds, finish):
        self.seconds = seconds
        self.finish = finish


class Threads(concurrent.futures.Executor):
    def submit(self, function, /, *arguments):
        loop = asyncio.get_running_loop()
        future = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run(function, *arguments):
            try:
                value = function(*arguments)
            except Exception as error:
                return future.set_exception(error)
            if isinstance(value, Blocked):
                return loop.call_later(value.seconds, run, value.finish)
            return future.set_result(value)

        run(function, *arguments)
        return future
