"""From a request's tokens to its cost, by the model's own price or a plugin's."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from olane._schema.json import load_payload, to_json
from olane._values.errors import ErrorCode, OlaneError, logger
from olane._values.fallback import members_of
from olane._values.model import Model
from olane._values.money import Price, dollars_text, is_sound, to_nanodollars
from olane._values.secrets import redacted_message
from olane.records import Dollars, Json, Usage

FindPrice: TypeAlias = Callable[[str, Mapping[str, Any]], Price | None]


class Prices:
    def __init__(self, finders: Sequence[FindPrice], plugin_failures: Callable[[], str]) -> None:
        """Later finders come first. One may raise `LookupError` to say how to get a price."""
        self._finders = list(reversed(finders))
        self._plugin_failures = plugin_failures
        self._look_up = lru_cache(maxsize=256)(self._ask_the_finders)

    def cost(self, name: str, usage: Usage, asked: Model | None = None) -> Dollars | None:
        """`name` is of the model that answered, which the one that was `asked` may wrap."""
        price = self._price(name, asked)
        if isinstance(price, Price) and price.is_free:
            return "0"
        if isinstance(price, str) or not (is_sound(usage) and usage.total_tokens):
            return None  # a server that reports no tokens has still charged for some
        try:
            dollars = price.of(usage)
            return None if dollars is None else dollars_text(to_nanodollars(dollars))
        except Exception as error:  # the reply is paid for, and must not be lost over its price
            logger.warning("The price of %s failed: %s", name, redacted_message(error))
            return None

    def check_known(self, model: Model) -> None:
        for each in members_of(model):
            price = self._price(each.name, each)
            if isinstance(price, str):
                raise OlaneError(
                    f"A cost_budget needs the price of the model {each.name!r}, which is unknown. "
                    f"{price}{self._plugin_failures()}",
                    ErrorCode.NOT_CONFIGURED,
                )

    def _price(self, name: str, asked: Model | None) -> Price | str:
        """Or else what to do about it."""
        own = asked.price if asked and isinstance(asked.price, Price) else None
        if asked is None or asked.name != name:
            found = self._look_up(name, "{}")
            return own if own and isinstance(found, str) else found
        return own or self._look_up(name, to_json(asked.identity()))

    def _ask_the_finders(self, name: str, identity: Json) -> Price | str:
        ways = ["In Python, you can set model.price = olane.Price(input=..., output=...)."]
        for find in self._finders:
            try:
                price = find(name, load_payload(identity))
            except LookupError as error:
                ways += [str(error)] if type(error) is LookupError else []
            except Exception as error:
                # Another plugin's price would be put in the place of this one's.
                cause = redacted_message(error)
                logger.warning("Looking up the price of %s failed: %s", name, cause)
                return f"Looking it up failed: {cause}"
            else:
                if isinstance(price, Price):
                    return price
        return " ".join(reversed(ways))
