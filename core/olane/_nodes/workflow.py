"""Workflows: tools in which code decides, and which can be a lane of their own."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, overload

from olane._nodes.branches import Branches, in_a_workflow
from olane._nodes.call import Call
from olane._nodes.tool import tool

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class WorkflowOptions(TypedDict, total=False):
    name: str
    description: str
    schema: Mapping[str, Any]
    requires_approval: bool
    hidden: bool


@overload
def workflow(function: F, /, **options: Unpack[WorkflowOptions]) -> F: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Callable[[F], F]: ...
def workflow(function: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Mark an async function or a node's method as a workflow. It must act only through its `Call`.

    After a wait or a crash it runs again from its top, and gets the recorded results back.
    """
    if function is None:
        return functools.partial(workflow, **options)
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"A workflow must be an async function, got {function!r:.80}.")
    if unknown := options.keys() - WorkflowOptions.__optional_keys__:
        raise TypeError(f"A workflow has no option {min(unknown)!r}. Put flags on its tools.")

    @functools.wraps(function)
    async def run(*arguments: Any, **keywords: Any) -> Any:
        call = next((value for value in keywords.values() if isinstance(value, Call)), None)
        if call and call.branches is None:
            call.branches = Branches()
        token = in_a_workflow.set(call is not None or in_a_workflow.get())
        try:
            return await function(*arguments, **keywords)
        finally:
            in_a_workflow.reset(token)

    return tool(run, idempotent=True, workflow=True, **options)
