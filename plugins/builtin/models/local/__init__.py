"""The `local` model: llama.cpp on this machine, with no key and no server to run."""

from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec

from olane import Model, hookimpl
from olane.kit import Default
from olane.plugins.models.local._model import LocalModel

__all__ = ["LocalModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"local": LocalModel}


@hookimpl
def olane_defaults() -> Iterable[Default]:
    way = 'For a local one, which needs no key: pip install ".[local]"'
    return [Default("model", "local", rank=20, lacks=None if find_spec("xllamacpp") else way)]
