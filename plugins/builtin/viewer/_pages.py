"""Rendering. Whatever is not a template's own markup is escaped, and made printable."""

import asyncio
import base64
import hashlib
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from olane.kit import one_line, printable, result_text, to_json
from olane.plugins.viewer._timeline import Family
from olane.records import Result


def render(name: str, **values: Any) -> str:
    return _environment().get_template(f"{name}.html").render(values)


def _context(family: Family, **values: Any) -> dict[str, Any]:
    usual: dict[str, Any] = {"root": "", "most": None}
    return usual | values | {"family": family, "lane": family.root}


async def lane_page(family: Family, **values: Any) -> str:
    return await asyncio.to_thread(render, "lane", **_context(family, **values))


def lane_pieces(family: Family, first: int, **values: Any) -> dict[str, str]:
    """By element id, the parts of the page that may have changed since a cycle was settled."""
    parts: Any = _environment().get_template("parts.html").make_module(_context(family, **values))
    found = {"summary": parts.summary(), "waits": parts.waits(family.open_waits())}
    found |= {"outcome": parts.outcome(family.root)}
    for cycle in family.root.cycles[first:]:
        found[f"{family.root.info.id}/{cycle.number}"] = parts.cycle(family.root, cycle)
    return {key: str(html) for key, html in found.items()}


@cache
def content_policy() -> str:
    """A second line of defence: only our one script runs, and nothing else is fetched."""
    digest = base64.b64encode(hashlib.sha256(_asset("live.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
    )


@cache
def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text("utf-8"))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(asset=_asset, content_policy=content_policy)
    environment.filters.update(
        line=one_line,
        count="{:,}".format,
        duration=_duration,
        when=_when,
        pretty=_pretty,
        brief=_brief,
        json=to_json,
        kind=lambda value: type(value).__name__,
    )
    return environment


def _duration(ms: int) -> str:
    if ms < 1000:
        return f"{max(0, ms)} ms"
    if ms < 60_000:
        return f"{ms / 1000:.1f} s"
    hours, minutes = divmod(ms // 60_000, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {ms // 1000 % 60} s"


def _when(time: int | str) -> str:
    try:
        moment = (
            datetime.fromisoformat(time)
            if isinstance(time, str)
            else datetime.fromtimestamp(time / 1000)
        )
        return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):
        return str(time)


def _pretty(payload: str) -> str:
    """JSON text indented, with its numbers and its order as they are; a string bare."""
    with suppress(ValueError, RecursionError):
        if payload.startswith('"'):
            return result_text(Result("", payload))
        # Indentation grows with the square of the depth.
        if len(payload) < 200_000 and "[" * 20 not in payload:
            return msgspec.json.format(payload, indent=2)
    return payload


def _brief(payload: str) -> str:
    """The start of JSON text, on one line."""
    if len(payload) < 2000:
        with suppress(ValueError, RecursionError):
            payload = msgspec.json.format(payload, indent=0)
    return one_line(payload, 140)
