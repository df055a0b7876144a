"""Policies, and how their answers combine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias

from attrs import field, frozen

from olane._nodes.arguments import BoundCall
from olane._nodes.lane_view import LaneView
from olane._schema.json import to_jsonable
from olane._values.errors import ErrorCode, OlaneError, TransientError, is_transient, logger
from olane._values.secrets import redacted_message
from olane._values.type_variables import Deps

Decision: TypeAlias = Literal["allow", "ask", "deny"]
_NO_DECISION = (
    "The policy %s denies, since it returned a %s that is not allow, ask, deny or None. "
    "To give a reason, raise OlaneError(reason, ErrorCode.NOT_AUTHORIZED)."
)


@frozen
class ProposedCall(Generic[Deps]):
    """A call before it starts. An outside client's call has no `lane` and no `deps`.

    `arguments` are the values that the tool will get, defaults included, as JSON data.
    """

    lane: LaneView | None
    address: str
    method: str
    arguments: Any
    read_only: bool
    requires_approval: bool
    deps: Deps = field(default=None, repr=False, eq=False)


class Policy(ABC):
    """A lane records its policies' names, and resumes only where all of them are present."""

    name: str
    version: str = ""
    """Tells apart policies of one name. A sub-lane runs only on a host with its parent's."""

    @abstractmethod
    async def check(self, call: ProposedCall) -> Decision | None:
        """Deny beats ask, and ask beats allow. If all say None, the tool's own flag decides.

        To deny with a reason for the model, raise `OlaneError(reason, ErrorCode.NOT_AUTHORIZED)`.
        """


def propose(call: BoundCall, values: Any, lane: LaneView | None, deps: Any) -> ProposedCall:
    """Each has its own copy of the values, so nobody can change what is approved or run."""
    tool = call.tool
    copy = to_jsonable(values)
    return ProposedCall(
        lane, call.address, tool.name, copy, tool.read_only, tool.requires_approval, deps
    )


async def needs_approval(
    policies: Sequence[Policy],
    call: BoundCall,
    values: Any,
    lane: LaneView | None = None,
    deps: Any = None,
) -> bool:
    """Raises if the call is denied."""
    decisions = [await _ask(policy, propose(call, values, lane, deps)) for policy in policies]
    return "ask" in decisions or (call.tool.requires_approval and "allow" not in decisions)


async def _ask(policy: Policy, call: ProposedCall) -> Decision | None:
    denial = f"The policy {policy.name!r} denies {call.method}() at {call.address}."
    try:
        decision = await policy.check(call)
    except Exception as error:
        cause = redacted_message(error, call.deps)
        if isinstance(error, OlaneError) and error.code is ErrorCode.NOT_AUTHORIZED:
            raise OlaneError(f"{denial} {cause}", ErrorCode.NOT_AUTHORIZED) from error
        logger.error("The policy %s raised: %s", policy.name, cause)
        if is_transient(error):
            message = f"The policy {policy.name!r} cannot decide on {call.method}() just now."
            raise TransientError(message, ErrorCode.NOT_AUTHORIZED) from error
        message = f"The policy {policy.name!r} failed, and so denies {call.method}()."
        raise OlaneError(message, ErrorCode.NOT_AUTHORIZED) from error
    if decision in ("allow", "ask", None):
        return decision
    if decision != "deny":
        logger.error(_NO_DECISION, policy.name, type(decision).__name__)
    raise OlaneError(denial, ErrorCode.NOT_AUTHORIZED)
