"""Errors of a call that say nothing of the call: the lane waits, and the model is not told."""

from typing import TYPE_CHECKING

from olane._engine.call_request import CallRequest
from olane._engine.resuming import tool_is_gone
from olane._engine.waits import last_wait, new_wait
from olane._journal.state import LaneState
from olane._nodes.registry import prefixes
from olane._schema.json import load_payload
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    DamageError,
    ErrorCode,
    NotSentError,
    OlaneError,
    StoreError,
    Suspended,
    TransientError,
)
from olane._values.secrets import redacted_message

if TYPE_CHECKING:
    from olane._engine.runner import Runner

_NO_NODE = (ErrorCode.NOT_FOUND, ErrorCode.FAILED_TO_DIAL_TARGET, ErrorCode.RECEIVE_FAILED)


def wait_if_it_passes(
    runner: "Runner", request: CallRequest, error: OlaneError, was_bound: bool, starts_before: int
) -> None:
    """Raises `Suspended` if a guard cannot decide, the store fails, or a node or tool is gone."""
    state = runner.state
    call = state.calls.get(request.key)
    is_safe_to_repeat = not (call and call.attempt) or call.attempt.repeatable
    if is_safe_to_repeat and _is_a_store_outage(error):
        error = TransientError(error.message, error.code)
    if isinstance(error, TransientError):
        runner.try_again_later(error)
        raise Suspended from None
    if not was_bound and _has_lost_its_tool(runner, request):
        runner.block(tool_is_gone(request.address, request.method or "").message)
        raise Suspended from None
    node = _known_node(state, request.address)
    if node is None or not _is_gone(runner, request.address, error, was_bound):
        return
    if starts_before and not is_safe_to_repeat:
        return  # a person asked for this try, and is asked again
    why = redacted_message(error)
    runner.block(f"It needs {node}. {why} It goes on when that node is back.")
    wait = last_wait(state, "node", request.key)
    runner.calls.suspend(wait or new_wait(state, "node", request.key, address=node), True)


def _is_a_store_outage(error: OlaneError) -> bool:
    """A store that refuses something gives another code."""
    is_a_failure = isinstance(error, StoreError) and error.code is ErrorCode.INTERNAL_ERROR
    return is_a_failure and not isinstance(error, DamageError)


def _has_lost_its_tool(runner: "Runner", request: CallRequest) -> bool:
    """The lane was offered it, and this version of its node lacks it."""
    node = runner.router.registry.get(request.address)
    if node is None or request.method in node.olane_tools:
        return False
    offered = runner.state.tools.values()
    return any((spec.address, spec.method) == (request.address, request.method) for spec in offered)


def _known_node(state: LaneState, address: str) -> str | None:
    """A node that the lane has seen. Any other address may be a mistake, for the model to mend."""
    known = {
        *load_payload(state.definition.flags),
        *(spec.address for spec in state.tools.values()),
        *(call.attempt.address for call in state.calls.values() if call.attempt),
    } - {"", CAPABILITIES}
    serving = (node for node in known if f"{address}/".startswith(f"{node}/"))
    return max(serving, key=len, default=None)


def _is_gone(runner: "Runner", address: str, error: OlaneError, was_bound: bool) -> bool:
    if error.code not in _NO_NODE:
        return False
    registry = runner.router.registry
    if isinstance(error, NotSentError):
        # A tool of this host may have had an effect before a call of its own was not sent.
        return not registry.serves(address)
    return not was_bound and not any(map(registry.get, prefixes(address)))
