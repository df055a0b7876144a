"""The table that comes with genai-prices. It is loaded on first use, and never downloaded."""

import re
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_BEDROCK_ID = re.compile(r"([a-z-]+\.)?anthropic\.")


@cache
def is_installed() -> bool:
    return find_spec("genai_prices") is not None


def context_window(name: str) -> int | None:
    """In tokens, for a name such as `anthropic:claude-sonnet-5-6`. None if it is not known."""
    found = find(name)
    return found[1].context_window if found else None


def find(name: str, endpoint: str = "") -> "tuple[Provider, ModelInfo] | None":
    vendor, model, url = _parts_of(name)
    if not (model and is_installed()):
        return None
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    try:
        return table.find_provider_model(model, None, None, url or endpoint)
    except LookupError:
        # On a server that is not in the table, a model's name says nothing of its price or size.
        if url:
            return None
    try:
        return table.find_provider_model(model, None, vendor, None)
    except LookupError:
        return None


def _parts_of(name: str) -> tuple[str, str, str]:
    """The vendor, its own name for the model, and the server's URL if the name has one."""
    vendor, _, model = name.partition(":")
    if vendor == "pydantic-ai":
        vendor, _, model = model.partition(":")
    model, *urls = re.split(r"@(?=https?://)", model, maxsplit=1, flags=re.IGNORECASE)
    if vendor.startswith("anthropic"):
        vendor = "aws" if _BEDROCK_ID.match(model) else "anthropic"
    elif vendor.startswith("openai"):
        vendor = "openai"
    return vendor, model.partition("?")[0], urls[0] if urls else ""
