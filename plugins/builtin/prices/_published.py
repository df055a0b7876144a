"""The table that comes with genai-prices. It is loaded on first use, and never downloaded."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Context, Decimal, localcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from attrs import frozen

from olane import Price
from olane.kit import now_ms
from olane.records import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices

_CLOUDS = {"anthropic-bedrock": "aws", "anthropic-vertex": "google", "anthropic-foundry": "azure"}
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?anthropic\.")


@cache
def is_installed() -> bool:
    return find_spec("genai_prices") is not None


def context_window(name: str) -> int | None:
    """In tokens, for a name such as `anthropic:claude-sonnet-5-6`. None if it is not known."""
    found = find(name)
    return found[1].context_window if found else None


def published_price(name: str, identity: Mapping[str, Any]) -> Price | None:
    found = find(name, str(identity.get("endpoint") or ""))
    if found is None:
        return None
    provider, model = found
    # The table has prices that depend on a setting, such as `service_tier`.
    settings = {key: value for key, value in identity.items() if isinstance(value, str)}
    rates = model.get_prices(_now())
    if rates.input_mtok is None or rates.output_mtok is None:
        return Price(input=0, output=0) if model.id.endswith(":free") else None
    return PublishedPrice(
        input=_base(rates.input_mtok),
        output=_base(rates.output_mtok),
        provider=provider,
        model=model,
        settings=settings,
        is_batched=name.startswith("anthropic-batch:"),
    )


@frozen(kw_only=True)
class PublishedPrice(Price):
    """Looked up for each request, since rates depend on its length and on the day."""

    provider: "Provider"
    model: "ModelInfo"
    settings: Mapping[str, str]
    is_batched: bool

    def of(self, usage: Usage) -> Decimal | None:
        import genai_prices

        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "cache_write_1h_tokens": usage.cache_write_1h_tokens,
            "web_searches": usage.web_searches,
            "storage_searches": usage.file_searches,
        }
        with localcontext(Context(prec=40)):  # and not the application's
            found = self.model.calc_price(
                genai_prices.Usage(**{name: count for name, count in counts.items() if count}),
                self.provider,
                genai_request_timestamp=_now(),
                price_context=self.settings,
            )
            # The library counts what it has no rate for as free.
            if usage.web_searches and found.model_price.web_searches_kcount is None:
                return None
            if usage.file_searches and found.model_price.storage_searches_kcount is None:
                return None
            if self.is_batched:  # which halves the price of tokens, and not that of searches
                return found.total_price - (found.input_price + found.output_price) / 2
            return found.total_price


def _base(rate: "Decimal | TieredPrices") -> Decimal:
    return rate if isinstance(rate, Decimal) else rate.base


def _now() -> datetime:
    return datetime.fromtimestamp(now_ms() / 1000, UTC)


def find(name: str, endpoint: str = "") -> "tuple[Provider, ModelInfo] | None":
    vendor, model, url = _parts_of(name)
    if not (model and is_installed()):
        return None
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    server = url or endpoint
    provider = next((each for each in table.providers if re.match(each.api_pattern, server)), None)
    if provider is None and (url or (endpoint and vendor == "openai")):
        return None  # on an unknown server, a model's name says nothing of its price or its size
    try:
        return table.find_provider_model(model, provider, vendor, None)
    except LookupError:
        return None


def _parts_of(name: str) -> tuple[str, str, str]:
    """The vendor, its own name for the model, and the server's URL if the name has one."""
    vendor, _, model = name.partition(":")
    if vendor == "pydantic-ai":
        vendor, _, model = model.partition(":")
    model, *urls = re.split(r"@(?=https?://)", model, maxsplit=1, flags=re.IGNORECASE)
    if vendor in _CLOUDS:
        vendor = _CLOUDS[vendor]
    elif vendor.startswith("anthropic"):
        vendor = "aws" if _BEDROCK_ID.match(model) else "anthropic"
    elif vendor.startswith("openai"):
        vendor = "openai"
    return vendor, model.partition("?")[0], urls[0] if urls else ""
