"""A peer's words as a model or a person gets them: labelled, quoted, and short enough."""

import functools
import json
import re
import shlex
import sqlite3
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import olane.prompts

# Claude Code takes 10,000 characters from a hook, and Codex about 2,500 tokens.
PAGE_BYTES = 8000
MOST_MESSAGES = 20
_SMALLEST_EXCERPT = 400
_HOST_TAG = re.compile(r"<(?=\||/?\s*(?:system|task-notification|hook_prompt))", re.IGNORECASE)
_JOINERS = "\u200c\u200d"  # some scripts and emoji need them


class Letter(NamedTuple):
    id: str
    sender: str
    answers: str | None
    awaited: bool
    text: str

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Letter":
        body = json.loads(row["body"])
        awaited = bool(body.get("metadata", {}).get("awaitsReply"))
        return cls(row["id"], row["sender_name"], row["answers"], awaited, text_of(body["parts"]))


def text_of(parts: Iterable[Mapping[str, Any]]) -> str:
    return "\n".join(
        part["text"] if part["kind"] == "text" else json.dumps(part, ensure_ascii=False)
        for part in parts
    )


def inert(line: str) -> str:
    """One line, with escapes, line breaks, invisible characters and the hosts' tags spelt out."""
    if not line.isprintable():
        line = "".join(ascii(letter)[1:-1] if _is_hidden(letter) else letter for letter in line)
    return _HOST_TAG.sub(r"\\x3c", line)


def _is_hidden(letter: str) -> bool:
    hidden = unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return hidden and letter not in f"\t{_JOINERS}"


def quote(text: str) -> str:
    """Every line starts with `> `, so none can pass for ours."""
    return "\n".join(f"> {inert(line)}" for line in re.split(r"\r?\n", text))


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(f"{olane.prompts.__path__[0]}/agents"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(quote=quote, inert=inert)
    return environment


def render(template: str, /, **values: object) -> str:
    return str(_environment().get_template(f"{template}.j2").render(values)).strip()


def frame(
    letters: Sequence[Letter], total: int, command: str, *, acting_as: str = "", offset: int = 0
) -> tuple[str, list[str]]:
    """As many letters as fit on a page, and their ids. Only the first is ever cut short.

    `command` runs `olane` in the reader's shell, where it may need `--as acting_as`.
    """
    values = {"start": offset, "olane": command, "acting_as": acting_as and shlex.quote(acting_as)}

    def page(count: int, end: int | None) -> str:
        return render("mail", letters=letters[:count], end=end, more=total - count, **values)

    def fits(count: int, end: int | None = None) -> bool:
        length = sum(len(letter.text[offset:end]) for letter in letters[:count])
        return length <= PAGE_BYTES and len(page(count, end).encode()) <= PAGE_BYTES

    count = 0
    while count < len(letters) and fits(count + 1):
        count += 1
    if count:
        return page(count, None), [letter.id for letter in letters[:count]]
    length = min(PAGE_BYTES, len(letters[0].text) - offset)
    while length > _SMALLEST_EXCERPT and not fits(1, offset + length):
        length = length * 9 // 10
    return page(1, offset + length), [letters[0].id]
