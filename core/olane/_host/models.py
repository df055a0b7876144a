"""A host's models, by name."""

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from olane._values.errors import ErrorCode, OlaneError, invalid_parameters
from olane._values.fallback import (
    FallbackModel,
    ModelChoice,
    members_of,
    model_names,
    model_text,
    objects_in,
)
from olane._values.model import Model
from olane._values.model_text import split_settings
from olane._values.outages import Outages
from olane._values.secrets import redacted_message


class HostModels:
    def __init__(
        self,
        default: ModelChoice | None,
        factory_for: Callable[[str], Callable[..., Model]],
        choose_default: Callable[[], str],
    ) -> None:
        self._default = default
        self._given = list(objects_in(default))
        self._factory_for = factory_for
        self._choose_default = choose_default
        self._by_name: dict[str, Model] = {}
        self._outages = Outages()

    def get(self, wanted: ModelChoice | None, of_node: ModelChoice | None = None) -> Model:
        if wanted is None or wanted == "":
            wanted = self._default or os.environ.get("OLANE_MODEL") or self._choose_default()
        if isinstance(wanted, Model):
            return wanted
        at_hand = [*objects_in(of_node), *self._given]
        models = self._members(wanted, at_hand)
        return models[0] if len(models) == 1 else FallbackModel(models, self._outages)

    def _members(self, wanted: ModelChoice, at_hand: Sequence[Model]) -> list[Model]:
        if isinstance(wanted, Model):
            return list(members_of(wanted))
        if isinstance(wanted, str):
            return self._named(wanted, at_hand)
        if not (isinstance(wanted, (list, tuple)) and wanted):
            raise invalid_parameters(
                f"A model is a name, a Model or a list of those, got {wanted!r:.80}."
            )
        return [model for each in wanted for model in self._members(each, at_hand)]

    def _named(self, wanted: str, at_hand: Sequence[Model]) -> list[Model]:
        for model in at_hand:
            if model.name == wanted:
                return [model]
        found: list[Model] = []
        for name in model_names(wanted):
            # One name may be in a list twice, for two endpoints.
            namesakes = [model for model in at_hand if model.name == name]
            unused = [model for model in namesakes if not any(model is each for each in found)]
            found.append(next(iter(unused or namesakes), None) or self._made(name))
        return found

    def _made(self, text: str) -> Model:
        if text not in self._by_name:
            model = self._make(*split_settings(str(text)))
            self._by_name[text] = self._by_name.setdefault(model_text(model), model)
        return self._by_name[text]

    def _make(self, name: str, settings: dict[str, Any]) -> Model:
        factory = self._factory_for(name)
        after_provider = name.partition(":")[2].strip()
        if not settings:
            return factory(after_provider)
        try:
            model = factory(after_provider, **deepcopy(settings))
        except (AttributeError, TypeError, ValueError) as error:
            raise OlaneError(
                f"The model {name!r:.100} does not take these settings. {redacted_message(error)}",
                ErrorCode.NOT_CONFIGURED,
            ) from None
        model.given_settings = settings
        return model

    def has(self, model: ModelChoice) -> bool:
        return all(
            any(each is given for given in self._given)
            or each is self._by_name.get(model_text(each))
            for each in objects_in(model)
        )

    def all(self) -> list[Model]:
        return [*self._given, *self._by_name.values()]
