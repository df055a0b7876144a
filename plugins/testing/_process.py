"""A group of tasks that can be killed as a process is: none of them takes another step."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
_CLEAN_UP_SECONDS = 15  # longer than a closing host waits for a side effect

# It runs the coroutine of a new task.
Watcher = Callable[[Awaitable[Any]], Awaitable[Any]]


class Process:
    """It has the task that `start` makes, and all the tasks that those make.

    To cancel them would run their `except` and `finally` blocks, which a crash does not. So they
    are frozen, and are cancelled only by `clean_up`, when nobody looks at what they do any more.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._other_factory: Any = self._loop.get_task_factory()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._watchers: dict[asyncio.Future[Any] | None, Watcher | None] = {}
        self._is_over = False
        self.died: asyncio.Future[None] = self._loop.create_future()
        self.cleaning_up: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_dead(self) -> bool:
        return self.died.done()

    def start(self, main: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        self._loop.set_task_factory(self._make_task)
        return self._make_own_task(main)

    @contextmanager
    def watching_new_tasks(self, watcher: Watcher) -> Iterator[None]:
        """The tasks that this one makes meanwhile, and theirs, unless they are Olane's own."""
        task = asyncio.current_task()
        outer = self._watchers.get(task)
        self._watchers[task] = watcher
        try:
            yield
        finally:
            self._watchers[task] = outer

    def kill(self) -> None:
        self.died.set_result(None)

    async def stop_if_dead(self) -> None:
        """In a dead process it never returns."""
        if self.is_dead:
            while not self.cleaning_up.done():
                with suppress(asyncio.CancelledError):  # a timeout, say
                    await asyncio.shield(self.cleaning_up)
            raise asyncio.CancelledError

    async def clean_up(self) -> None:
        self.cleaning_up.set_result(None)
        try:
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                while self._tasks:
                    await asyncio.sleep(0)  # so that each has started
                    for task in self._tasks:
                        task.cancel()
                    if self._tasks:
                        await asyncio.wait(self._tasks)
        finally:
            self._is_over = True
            self._restore_task_factory()

    def _restore_task_factory(self) -> None:
        """Tests that run side by side can end in any order."""
        factory: Any = self._loop.get_task_factory()
        while isinstance(owner := getattr(factory, "__self__", None), Process) and owner._is_over:
            factory = owner._other_factory
        self._loop.set_task_factory(factory)

    def _make_task(self, _loop: Any, coroutine: Any, **options: Any) -> asyncio.Future[Any]:
        if asyncio.current_task(self._loop) in self._tasks:
            return self._make_own_task(coroutine, **options)
        return self._make_plain_task(coroutine, **options)

    def _make_plain_task(self, coroutine: Any, **options: Any) -> asyncio.Future[Any]:
        if self._other_factory:
            task: asyncio.Future[Any] = self._other_factory(self._loop, coroutine, **options)
            return task
        return asyncio.Task(coroutine, loop=self._loop, **options)

    def _make_own_task(self, coroutine: Any, **options: Any) -> asyncio.Future[Any]:
        watcher = None if _is_olane_s(coroutine) else self._watchers.get(asyncio.current_task())

        async def run() -> Any:
            itself = asyncio.current_task()
            assert itself
            self._tasks.add(itself)  # an eager task can make others before it is returned
            self._watchers[itself] = watcher
            try:
                await self._freeze_if_dead()
            except asyncio.CancelledError:
                itself.cancel()  # at its first await, since anyio counts on a task's start
            work = watcher(coroutine) if watcher else coroutine
            return await step_by_step(work, before_step=self._freeze_if_dead)

        def forget(task: asyncio.Future[Any]) -> None:
            self._tasks.discard(task)
            self._watchers.pop(task, None)
            coroutine.close()  # it may never have started

        task = self._make_plain_task(run(), **options)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task

    async def _freeze_if_dead(self) -> None:
        if not self.cleaning_up.done():
            await self.stop_if_dead()


def _is_olane_s(coroutine: Any) -> bool:
    frame = getattr(coroutine, "cr_frame", None)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("olane.")


@types.coroutine
def step_by_step(
    work: Awaitable[T],
    before_step: Callable[[], Awaitable[None]] | None = None,
    on_pause: Callable[[Any], None] = lambda _: None,
) -> Generator[Any, Any, T]:
    """Await `work`. `on_pause` is given each future that it waits for."""
    steps = work.__await__()
    error: BaseException | None = None
    while True:
        try:
            if before_step:
                yield from before_step().__await__()
        except asyncio.CancelledError as cancelled:
            error = cancelled
        try:
            future = steps.throw(error) if error else steps.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        error = None
        on_pause(future)
        try:
            yield future
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as thrown:
            error = thrown
