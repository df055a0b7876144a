"""Policies, and how their answers combine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from attrs import frozen

from olane._journal.state import load_payload
from olane._nodes.registry import Target
from olane._values.errors import ErrorCode, OlaneError, logger, redacted_message
from olane.records import Json

if TYPE_CHECKING:
    from olane._lanes.lane import Lane

Decision: TypeAlias = Literal["allow", "ask", "deny"]
_NO_DECISION = (
    "The policy %s denies, since it returned a %s that is not allow, ask, deny or None. "
    "To give a reason, raise OlaneError(reason, ErrorCode.NOT_AUTHORIZED)."
)


@frozen
class ProposedCall:
    """A call, resolved and checked, before it starts. An outside client's call has no `lane`."""

    lane: "Lane | None"
    address: str
    method: str
    arguments: Any
    read_only: bool
    requires_approval: bool


class Policy(ABC):
    """A lane records its policies' names, and resumes only where all of them are present."""

    name: str

    @abstractmethod
    async def check(self, call: ProposedCall) -> Decision | None:
        """Deny beats ask, and ask beats allow. If all say None, the tool's own flag decides.

        To deny with a reason for the model, raise `OlaneError(reason, ErrorCode.NOT_AUTHORIZED)`.
        """


async def decide(
    policies: Sequence[Policy], lane: "Lane | None", target: Target, arguments: Json
) -> Literal["allow", "ask"] | None:
    """Raises if the call is denied."""
    tool, decisions = target.tool, set()
    for policy in policies:
        # Each gets its own copy of the arguments, so none can change what is approved or run.
        flags = tool.read_only, tool.requires_approval
        try:
            decision = await policy.check(
                ProposedCall(lane, target.address, tool.name, load_payload(arguments), *flags)
            )
        except Exception as error:
            if isinstance(error, OlaneError) and error.code is ErrorCode.NOT_AUTHORIZED:
                raise _denial(policy, target, f" {redacted_message(error)}") from error
            logger.error("The policy %s raised: %s", policy.name, redacted_message(error))
            message = f"The policy {policy.name!r} failed, and so denies {tool.name}()."
            raise OlaneError(message, ErrorCode.NOT_AUTHORIZED) from error
        if decision not in ("allow", "ask", None):
            if decision != "deny":
                logger.error(_NO_DECISION, policy.name, type(decision).__name__)
            raise _denial(policy, target)
        decisions.add(decision)
    return "ask" if "ask" in decisions else "allow" if "allow" in decisions else None


def _denial(policy: Policy, target: Target, reason: str = "") -> OlaneError:
    message = f"The policy {policy.name!r} denies {target.tool.name}() at {target.address}.{reason}"
    return OlaneError(message, ErrorCode.NOT_AUTHORIZED)
