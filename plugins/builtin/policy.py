"""A policy of patterns, given in code or in `OLANE_HOME/policy.toml`."""

import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, Self

from olane import ErrorCode, OlaneError, Policy, ProposedCall, hookimpl
from olane.kit import did_you_mean, home

__all__ = ["PatternPolicy"]

_DECISIONS: tuple[Literal["deny", "ask", "allow"], ...] = ("deny", "ask", "allow")
_GROUP = re.compile(r"\[!?[^\]]+\]")
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_.@+=:~-"


class PatternPolicy(Policy):
    """Shell patterns over `o://node/method`, in any letter case. `o://node` covers its tools."""

    def __init__(
        self,
        *,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        name: str = "patterns",
    ) -> None:
        self.name = name
        self._rules = {
            "allow": _rules(allow, broadly=False),
            "ask": _rules(ask, broadly=True),
            "deny": _rules(deny, broadly=True),
        }
        rules = repr([sorted(self._rules[decision]) for decision in _DECISIONS])
        self.version = hashlib.sha256(rules.encode()).hexdigest()[:16]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        import tomllib

        try:
            lists: dict[str, list[str]] = {}
            for key, patterns in tomllib.loads(path.read_text(encoding="utf-8-sig")).items():
                if key.lower() not in _DECISIONS:
                    raise ValueError(
                        f"{key!r} is not allow, ask or deny.{did_you_mean(key, _DECISIONS)}"
                    )
                lists.setdefault(key.lower(), []).extend(
                    patterns if isinstance(patterns, list) else [patterns]
                )
            return cls(**lists, name=path.name.lower())
        except UnicodeDecodeError as error:
            raise OlaneError(
                f"{path} is not UTF-8. Save it as UTF-8.", ErrorCode.NOT_CONFIGURED
            ) from error
        except (OSError, ValueError, OlaneError) as error:
            raise OlaneError(f"{path}: {error}", ErrorCode.NOT_CONFIGURED) from error

    async def check(self, call: ProposedCall) -> Literal["allow", "ask", "deny"] | None:
        address, method = call.address.lower(), call.method.lower()
        for decision in _DECISIONS:
            for nodes, methods in self._rules[decision]:
                if fnmatchcase(method, methods) and fnmatchcase(address, nodes):
                    return decision
        return None


def _rules(patterns: Iterable[str], *, broadly: bool) -> list[tuple[str, str]]:
    """Pairs of patterns for an address and a method, so that no `*` reaches from one to the other.

    `o://shop/get*` may mean some tools of one node, or some nodes. Only `broadly` is it both.
    """
    rules = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        text = pattern.strip().lower().rstrip("/") if isinstance(pattern, str) else ""
        if not re.fullmatch(r"\*|(o://|\*/)\S+", text):
            message = f"{pattern!r} is not a pattern. Write o://node/method, or */method."
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        if problem := _why_it_matches_nothing(text):
            raise OlaneError(f"{pattern!r} can match nothing: {problem}", ErrorCode.NOT_CONFIGURED)
        text = re.sub("^o://(leader/)+", "o://", text)
        nodes, _, methods = text.rpartition("/")
        names_tools = nodes not in ("", "o:/")
        if names_tools:
            rules.append((nodes, methods))
        if not names_tools or (nodes != "*" and (broadly or not re.search(r"[*?[]", text))):
            rules.append((text, "*"))
    return rules


def _why_it_matches_nothing(text: str) -> str | None:
    path = text.removeprefix("o://")
    for group in _GROUP.findall(path):
        letters = "".join(filter(str.isalnum, group))
        if not any(fnmatchcase(character, group) for character in _NAME_CHARACTERS + letters):
            return f"no name has a character of {group}."
    if stray := re.search(r"[^\w.@+=:~*?/-]", _GROUP.sub("?", path)):
        return f"no address has {stray[0]!r}. Write each pattern as an entry of its own."
    if not {"", ".", ".."}.isdisjoint(path.split("/")):
        return "no address has an empty part, or one of dots."
    return None


@hookimpl
def olane_policy() -> Policy | None:
    files = sorted(home().glob("[pP][oO][lL][iI][cC][yY].[tT][oO][mM][lL]"))
    return PatternPolicy.from_file(files[0]) if files else None
