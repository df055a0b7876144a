"""Temporal hands lanes to a pool of workers. `olane_temporal.pool` has the API."""

from collections.abc import Mapping

from olane import hookimpl


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {"temporal-worker": "olane_temporal._command:worker_command"}
