"""A policy of patterns, given in code or in `OLANE_HOME/policy.toml`."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from olane import ErrorCode, OlaneError, Policy, ProposedCall, hookimpl
from olane.kit import did_you_mean, home

__all__ = ["PatternPolicy"]

_DECISIONS: tuple[Literal["deny", "ask", "allow"], ...] = ("deny", "ask", "allow")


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
        self._rules = {"allow": _compile(allow), "ask": _compile(ask), "deny": _compile(deny)}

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
        path = f"{call.address}/{call.method}"
        for decision in _DECISIONS:
            if self._rules[decision].match(path) or self._rules[decision].match(call.address):
                return decision
        return None


def _compile(patterns: Iterable[str]) -> re.Pattern[str]:
    parts = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (
            isinstance(pattern, str)
            and re.fullmatch(r"(o://|\*)\S*", pattern.strip(), re.IGNORECASE)
        ):
            message = (
                f"{pattern!r} would match nothing. Write o://node/method, or */method for any node."
            )
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        short = re.sub("^o://(leader/)+", "o://", pattern.strip().rstrip("/"), flags=re.IGNORECASE)
        parts.append(fnmatch.translate(short))
    return re.compile("|".join(parts) or "(?!)", re.IGNORECASE)


@hookimpl
def olane_policy() -> Policy | None:
    files = sorted(home().glob("[pP][oO][lL][iI][cC][yY].[tT][oO][mM][lL]"))
    return PatternPolicy.from_file(files[0]) if files else None
