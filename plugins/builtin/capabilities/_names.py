"""Names for tools that every provider accepts."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Sequence

_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST = 64
_LEGAL = re.compile(rf"[a-zA-Z0-9_-]{{1,{_LONGEST}}}")


def legal_names(tools: Sequence[tuple[str, str]], reserved: Collection[str]) -> list[str]:
    """A distinct name for each address and method, which does not depend on their order.

    Each gets the first of these that no other tool wants: its own name, that name made legal,
    the same after its node's name, and its name with a hash.
    """
    methods = [method for _, method in tools]
    if len({*methods, *reserved}) == len(methods) + len(reserved) and all(
        map(_LEGAL.fullmatch, methods)
    ):
        return methods
    names: dict[tuple[str, str], str] = {}
    taken = set(reserved)
    for propose in (_as_it_is, _made_legal, _with_node, _with_hash):
        wanted = {tool: propose(*tool) for tool in tools if tool not in names}
        counts = Counter(wanted.values())
        for tool, name in wanted.items():
            if counts[name] == 1 and name not in taken and _LEGAL.fullmatch(name):
                names[tool] = name
        if len(names) == len(tools):
            break
        taken.update(wanted.values())
    return [names[tool] for tool in tools]


def _as_it_is(_address: str, method: str) -> str:
    return method


def _made_legal(_address: str, method: str) -> str:
    return _ILLEGAL.sub("_", method)


def _with_node(address: str, method: str) -> str:
    return _ILLEGAL.sub("_", f"{address.removeprefix('o://')}_{method}")


def _with_hash(address: str, method: str) -> str:
    digest = hashlib.sha256(f"{address} {method}".encode(errors="backslashreplace")).hexdigest()
    return f"{_made_legal(address, method)[: _LONGEST - 13]}_{digest[:12]}"
