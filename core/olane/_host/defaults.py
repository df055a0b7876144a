"""The model and the store of a host that is given none. Plugins propose them."""

from collections.abc import Iterable
from typing import Literal

from attrs import frozen

from olane._values.errors import ErrorCode, OlaneError


@frozen
class Default:
    """Of the proposals of a kind that lack nothing, the one with the lowest `rank` is used."""

    kind: Literal["model", "store"]
    name: str
    rank: int = 0
    lacks: str | None = None
    """If it cannot be used as things stand, a sentence that says what to do."""


def choose(kind: str, proposals: Iterable[Default], failures: str) -> str:
    ranked = sorted((each for each in proposals if each.kind == kind), key=lambda each: each.rank)
    for proposal in ranked:
        if not proposal.lacks:
            return proposal.name
    ways = " ".join(each.lacks for each in ranked if each.lacks) or f"Give one as {kind}=."
    raise OlaneError(f"There is no {kind}. {ways}{failures}", ErrorCode.NOT_CONFIGURED)
