"""What is known of a Claude model from its id, in any platform's spelling."""

import re

from attrs import frozen

_ID = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d{1,2})(?:-(\d{1,2}))?(?!\d)")
# A newer model is not taken to refuse what this one does.
_NEWEST = (5, 6)


@frozen
class Family:
    context_tokens: int = 200_000
    most_output_tokens: int | None = None
    refused_thinking: tuple[str, ...] = ()


def family_of(model: str) -> Family:
    found = _ID.search(model)
    if not found:
        return Family()
    line = found[1]
    version = int(found[2]), int(found[3] or 0)
    if version < (4, 6):
        return Family(200_000, 64_000, ("adaptive", "between_tools"))
    if version > _NEWEST:
        return Family(1_000_000)
    refused = ["enabled"] if version >= (4, 7) else []
    if line in ("fable", "mythos") or (line != "haiku" and version >= (5, 5)):
        refused.append("disabled")
    return Family(1_000_000, 128_000, tuple(refused))
