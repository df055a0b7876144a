"""`olane temporal-worker`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from olane import ErrorCode, OlaneError
from olane.kit import redacted_message
from olane.plugins.cli.support import Console, command, model_option, store_option, until_stopped
from olane.plugins.cli.toolbox import host_with

if TYPE_CHECKING:
    from temporalio.client import Client


@command("temporal-worker")
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="FILE.py..."
)
@click.option("--temporal", metavar="HOST:PORT", help="Default: TEMPORAL_ADDRESS, or localhost.")
@click.option("--task-queue", default="olane", show_default=True, metavar="NAME")
@click.option("--max-lanes", default=100, show_default=True, type=click.IntRange(1), metavar="N")
@model_option("The model that the lanes were submitted with.")
@click.option("--transport", metavar="URL", help="For lanes that call nodes in other processes.")
@store_option
async def worker_command(
    console: Console, files: Sequence[Path], temporal: str | None, task_queue: str, **options: Any
) -> None:
    """Run the lanes that Temporal hands out, with the nodes and tools of these files."""
    from olane_temporal.pool import Pool

    async with host_with(files, **options) as (host, _):
        nodes = [name for name, node in host.nodes.items() if not node.system_node]
        async with Pool(host, await _connect(temporal), task_queue).worker():
            await until_stopped(
                lambda: console.report(
                    {"task_queue": task_queue, "nodes": nodes},
                    f"Running the lanes of {', '.join(nodes)} from the task queue {task_queue}",
                )
            )


async def _connect(address: str | None) -> "Client":
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig
    from temporalio.service import RPCError

    try:
        settings = ClientConfig.load_client_connect_config()
        settings["target_host"] = address or settings.get("target_host") or "localhost:7233"
        client = await Client.connect(**settings)
        namespace = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(namespace)
    except (RPCError, RuntimeError, ValueError) as error:
        raise OlaneError(
            "Temporal cannot be used. Check --temporal and the TEMPORAL_ variables. "
            + redacted_message(error).partition("\n")[0],
            ErrorCode.FAILED_TO_DIAL_TARGET,
        ) from error
    return client
