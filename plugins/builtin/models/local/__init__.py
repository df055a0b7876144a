"""The `local` model: llama.cpp on this machine, with no key and no server to run."""

from collections.abc import Callable, Mapping

from olane import Model, hookimpl
from olane.plugins.models.local._model import LocalModel

__all__ = ["LocalModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"local": LocalModel}
