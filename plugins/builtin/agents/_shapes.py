"""Cards and messages, which are camelCase on the wire."""

import functools
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

import cattrs
from attrs import field, fields, frozen, has
from cattrs.gen import make_dict_structure_fn, override
from cattrs.v import format_exception

from olane import ErrorCode, OlaneError
from olane.plugins.agents._database import CLAUDE_CODE, CODEX
from olane.plugins.agents._presence import address_of, user_name

TaskState = Literal["submitted", "working", "input-required", "completed", "canceled", "failed"]


class AgentKind(StrEnum):
    """The known kinds. Any other string is a kind too."""

    CLAUDE_CODE = CLAUDE_CODE
    CODEX = CODEX
    AGENT = "agent"


class KindMetadata(NamedTuple):
    title: str
    default_skills: tuple[str, ...] = ()


_CODING = "code.read", "code.edit", "shell.exec"
AGENT_KIND_METADATA: Mapping[str, KindMetadata] = {
    AgentKind.CLAUDE_CODE: KindMetadata("Claude Code", _CODING),
    AgentKind.CODEX: KindMetadata("Codex", _CODING),
    AgentKind.AGENT: KindMetadata("Agent"),
}


def iso_time(ms: int | None = None) -> str:
    time = datetime.now(UTC) if ms is None else datetime.fromtimestamp(ms / 1000, UTC)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Wire:
    __slots__ = ()

    def as_json(self) -> dict[str, Any]:
        found = {_key(each.name): getattr(self, each.name) for each in fields(type(self))}  # type: ignore[arg-type]
        return {key: _plain(value) for key, value in found.items() if value is not None}

    @classmethod
    def from_json(cls, data: Any) -> Self:
        try:
            return _converter().structure(_expect(dict, data), cls)
        except (cattrs.BaseValidationError, ValueError) as error:
            causes = "; ".join(cattrs.transform_error(error, format_exception=_cause))
            message = f"That is not a valid {cls.__name__}: {causes}."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error


@frozen
class Skill(_Wire):
    id: str
    name: str | None = None
    description: str | None = None
    examples: list[str] | None = None
    tags: list[str] | None = None


@frozen
class Capabilities(_Wire):
    streaming: bool = False
    push_notifications: bool = False
    state_transition_history: bool = False


@frozen
class Identity(_Wire):
    kind: str
    session_id: str
    user: str
    registering_pid: int | None = None
    registered_at: str = field(factory=iso_time)


@frozen(kw_only=True)
class AgentCard(_Wire):
    """What an agent says of itself. `url` is its address."""

    name: str
    description: str | None = None
    url: str
    provider: Any = None
    version: str = "1.0.0"
    capabilities: Capabilities = Capabilities()
    default_input_modes: list[str] = field(factory=lambda: ["text"])
    default_output_modes: list[str] = field(factory=lambda: ["text"])
    skills: list[Skill] = field(factory=list)
    olane: Identity

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.olane, Identity):
            raise TypeError("Make a card with AgentCard.for_session, or of dicts with from_json.")

    @classmethod
    def for_session(
        cls, kind: str, session_id: str, *, user: str | None = None, pid: int | None = None
    ) -> Self:
        """The card of `o://agent-<user>-<kind>-<session>`, with the skills of its kind."""
        title, skills = AGENT_KIND_METADATA.get(kind, KindMetadata(kind))
        return cls(
            name=f"{title} session {session_id}",
            url=address_of(kind, session_id, user),
            skills=[Skill(name) for name in skills],
            olane=Identity(kind, session_id, user or user_name(), pid),
        )


@frozen
class File(_Wire):
    uri: str
    name: str | None = None
    mime_type: str | None = None


@frozen
class MessagePart(_Wire):
    kind: Literal["text", "file", "data"]
    text: str | None = None
    file: File | None = None
    data: Any = None

    def __attrs_post_init__(self) -> None:
        if getattr(self, self.kind, None) is None:
            raise ValueError(f"a part of kind {self.kind!r} needs {self.kind!r}")


@frozen
class Task(_Wire):
    id: str
    state: TaskState = "submitted"


@frozen(kw_only=True)
class InboxMessage(_Wire):
    """`sender` is `from` on the wire. A reply's `correlation_id` is the id that it answers."""

    id: str
    sender: str
    to: str
    sent_at: str = field(factory=iso_time)
    parts: list[MessagePart]
    task: Task | None = None
    correlation_id: str | None = None
    metadata: dict[str, Any] | None = None


@functools.cache
def _key(name: str) -> str:
    first, *rest = name.split("_")
    return "from" if name == "sender" else first + "".join(word.title() for word in rest)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.as_json() if isinstance(value, _Wire) else value


def _expect(kind: type, value: Any) -> Any:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"expected {kind.__name__}, got {value!r:.60}")
    return value


def _cause(error: BaseException, kind: type | None) -> str:
    return str(error) if isinstance(error, ValueError) else format_exception(error, kind)


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    for kind in (str, int, bool):  # cattrs would make "None" of None, and True of "false"
        converter.register_structure_hook(kind, lambda value, kind: _expect(kind, value))
    converter.register_structure_hook_func(
        lambda kind: kind == list[str],
        lambda value, _: [_expect(str, item) for item in _expect(list, value)],
    )

    def renaming(cls: Any) -> Callable[..., Any]:
        names: Any = {each.name: override(rename=_key(each.name)) for each in fields(cls)}
        return make_dict_structure_fn(cls, converter, **names)

    converter.register_structure_hook_factory(has, renaming)
    return converter
