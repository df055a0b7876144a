"""What the application grants to one request."""

from typing import Any

from attrs import field, frozen, validators


@frozen(kw_only=True)
class Access:
    """Who is asking. Take it from your own login, and never from the request's body."""

    scope: Any
    """The request reaches every thread of this scope, and nothing of another."""
    by: str = field(validator=validators.instance_of(str))
    """The person's name, which is recorded with each of their answers."""
    may_approve: bool = field(validator=validators.instance_of(bool))
    """If False, approvals are left to someone else, and the stream waits for them."""
    lane: str | None = None
    """Serve only this lane of the scope: to follow, answer and stop. No new turn can start."""
