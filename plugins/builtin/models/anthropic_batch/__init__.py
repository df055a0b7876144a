"""The model `anthropic-batch:MODEL`. `docs/batches.md` describes how a turn is paid for once."""

from collections.abc import Callable, Iterable, Mapping

from olane import Host, Model, Node, hookimpl
from olane.plugins.models.anthropic_batch._collector import Collector
from olane.plugins.models.anthropic_batch._model import AnthropicBatchModel

__all__ = ["AnthropicBatchModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"anthropic-batch": AnthropicBatchModel}


@hookimpl
def olane_nodes(host: Host) -> Iterable[Node]:
    return [Collector(host)]
