"""Keys for the calls of a workflow's tasks, whose order differs from one run to the next."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from attrs import define

from olane._schema.json import digest


@define
class _Branch:
    owner: "Branches"
    task: asyncio.Task[Any] | None
    name: str
    calls: int = 0


_current: ContextVar[_Branch | None] = ContextVar("branch", default=None)
# True in a workflow's own code, and not in the calls that it makes.
in_a_workflow = ContextVar("in_a_workflow", default=False)


class Branches:
    """A task is named after its first call and the task that started it. Its calls are numbered."""

    def __init__(self) -> None:
        self._main = asyncio.current_task()
        self._names: Counter[str] = Counter()

    def next_key(self, *asked: Any) -> str | None:
        """None in the workflow's own task, whose calls are numbered as any tool's are."""
        task = asyncio.current_task()
        if task is self._main:
            return None
        branch = _current.get()
        if branch is None or branch.owner is not self or branch.task is not task:
            above = branch.name if branch and branch.owner is self else ""
            name = self._new_name(digest(above, *asked)[:8])
            branch = _Branch(self, task, f"{name}_{above.partition('_')[0]}" if above else name)
            _current.set(branch)
        branch.calls += 1
        return f"{branch.name}:{branch.calls}"

    def _new_name(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}-{self._names[name]}"


def starters_of(branch: str, branches: Iterable[str]) -> set[str]:
    """The task that started this one, the task that started that, and so on to the main one."""
    by_own_name = {each.partition("_")[0]: each for each in branches}
    found = {""}
    while (branch := by_own_name.get(branch.partition("_")[2], "")) not in found:
        found.add(branch)
    return found


def branch_of(key: str) -> str:
    """The name of the task that made an inner call. Empty for the main one."""
    return key.rpartition(".[")[2].rpartition(":")[0] if key.endswith("]") else ""
