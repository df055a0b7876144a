"""A host's models, by name."""

import os
from collections.abc import Callable

from olane._values.model import Model


class HostModels:
    def __init__(
        self,
        default: str | Model | None,
        make: Callable[[str], Model],
        choose_default: Callable[[], str],
    ) -> None:
        self._default = default
        self._make = make
        self._choose_default = choose_default
        self._by_name: dict[str, Model] = {}

    def get(self, wanted: str | Model | None) -> Model:
        default = self._default
        wanted = wanted or default or os.environ.get("OLANE_MODEL") or self._choose_default()
        if isinstance(wanted, Model):
            return wanted
        if isinstance(default, Model) and wanted == default.name:
            return default
        if wanted not in self._by_name:
            model = self._make(str(wanted))
            self._by_name[wanted] = self._by_name.setdefault(model.name, model)
        return self._by_name[wanted]

    def has(self, model: Model) -> bool:
        return model is self._default or model is self._by_name.get(model.name)

    def all(self) -> list[Model]:
        return [
            each for each in (self._default, *self._by_name.values()) if isinstance(each, Model)
        ]
