"""`--workflow NAME --params JSON`, in place of an intent."""

from typing import Any

import click

from olane import Address, ErrorCode, Host, Node, OlaneError
from olane.kit import did_you_mean, no_node
from olane.plugins.cli.support import parse_json
from olane.plugins.cli.toolbox import LooseTools

workflow_option = click.option(
    "--workflow", metavar="NAME", help="In place of an intent: a workflow of the --tools files."
)
params_option = click.option("--params", metavar="JSON", help="The workflow's arguments.")


def read_params(intent: str | None, workflow: str | None, params: str | None) -> dict[str, Any]:
    """Raises unless the command has exactly one of an intent and a workflow."""
    if (intent is None) == (workflow is None):
        raise click.UsageError("Give either an INTENT or --workflow NAME.")
    if params is None:
        return {}
    if workflow is None:
        raise click.UsageError("--params goes with --workflow NAME.")
    values = parse_json("--params", params)
    if not isinstance(values, dict):
        message = """--params must be a JSON object, such as '{"order_id": "A17"}'."""
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
    return values


def node_with_workflow(host: Host, name: str, address: str | None) -> Node:
    """The one node that has it. `address` chooses among several."""
    nodes = {each: node for each, node in host.nodes.items() if not node.system_node}
    if address is not None and nodes:
        if Address(address) not in nodes:
            raise no_node(address, nodes)
        nodes = {address: nodes[Address(address)]}
    found = [node for node in nodes.values() if name in _workflows_of(node)]
    found = [node for node in found if not isinstance(node, LooseTools)] or found
    if len(found) == 1:
        return found[0]
    if found:
        places = " and ".join(str(node.address) for node in found)
        message = f"{places} each have a workflow {name!r}. Choose with --node."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
    known = sorted({each for node in nodes.values() for each in _workflows_of(node)})
    if any(name in node.olane_tools for node in nodes.values()):
        way = " That is a tool. Mark it with @olane.workflow."
    elif known:
        way = did_you_mean(name, known) or f" There are: {', '.join(known[:20])}."
    else:
        way = " Give --tools a file that has it."
    raise OlaneError(f"No workflow {name!r:.100}.{way}", ErrorCode.NOT_FOUND)


def _workflows_of(node: Node) -> list[str]:
    return [name for name, tool in node.olane_tools.items() if tool.workflow]
