"""Running, resuming, forking and cancelling a lane."""

import asyncio
import shlex
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from olane import (
    Address,
    ErrorCode,
    File,
    Host,
    Lane,
    LaneNode,
    LaneStatus,
    Node,
    OlaneError,
    OwnershipError,
)
from olane.kit import CAPABILITIES, no_node, redacted_message, workflow_intent
from olane.plugins.cli._costs import dollars
from olane.plugins.cli._progress import Progress
from olane.plugins.cli.answering import ask_on_the_spot, describe_wait, next_steps
from olane.plugins.cli.support import (
    FAILED,
    INTERRUPTED,
    WAITING,
    Console,
    as_text,
    command,
    count,
    find_id,
    model_option,
    parse_json,
    reading_host,
    store_option,
    transport_option,
)
from olane.plugins.cli.toolbox import host_with, mcp_option, tools_option
from olane.plugins.cli.workflows import (
    node_with_workflow,
    params_option,
    read_params,
    workflow_option,
)
from olane.plugins.mcp import mcp_nodes
from olane.plugins.prompts import JinjaPromptLoader
from olane.records import Wait

_CANCEL_SECONDS = 10
_TERMINATED = 128 + signal.SIGTERM
_prompts_option = click.option(
    "--prompts", metavar="FOLDER", help="Templates that override the built-in ones."
)
_reach_option = click.option(
    "--reach",
    multiple=True,
    metavar="ADDRESS",
    help="Let the lane use a node of another process, or a system node. May be repeated.",
)
_instructions_option = click.option(
    "--instructions", metavar="TEXT", help="A system prompt, in place of the node's."
)
_max_cycles_option = click.option(
    "--max-cycles", type=int, metavar="N", help="Default: MAX_CYCLES, or 20."
)
_token_budget_option = click.option(
    "--token-budget", type=int, metavar="N", help="Fail the lane once it has used this many."
)
_cost_budget_option = click.option(
    "--cost-budget", metavar="DOLLARS", help="Fail the lane once it has spent this much."
)
_time_budget_option = click.option(
    "--time-budget", type=float, metavar="SECONDS", help="Of running, without its waits."
)


@command("run")
@click.argument("intent", required=False)
@workflow_option
@params_option
@click.option(
    "--file",
    "attachments",
    multiple=True,
    metavar="PATH",
    help="An image, a PDF or a text file that goes with the intent. May be repeated.",
)
@click.option("--thread", metavar="NAME", help="Make it the next turn of this conversation.")
@click.option("--scope", metavar="JSON", help="The scope of the lane, and of its thread.")
@tools_option
@mcp_option
@model_option("Such as anthropic:MODEL or local. Default: the node's, or else OLANE_MODEL.")
@click.option("--node", metavar="ADDRESS", help="Which of the files' lane nodes takes the intent.")
@_instructions_option
@click.option(
    "--offer",
    multiple=True,
    metavar="NAME",
    help="Offer the model an optional capability, such as wait or schedule. May be repeated.",
)
@store_option
@click.option(
    "--context", multiple=True, metavar="TEXT", help="Background for the intent. May be repeated."
)
@_max_cycles_option
@_token_budget_option
@_cost_budget_option
@_time_budget_option
@_reach_option
@transport_option
@click.option("--previous", metavar="REF", help="Carry on that lane's conversation.")
@_prompts_option
async def run_command(
    console: Console,
    intent: str | None,
    workflow: str | None,
    params: str | None,
    attachments: Sequence[str],
    scope: str | None,
    files: Sequence[Path],
    mcp: Sequence[Path],
    model: str | list[str] | None,
    node: str | None,
    store: str | None,
    prompts: str | None,
    reach: Sequence[str],
    transport: str,
    **given: Any,
) -> int:
    """Turn an intent into tool calls, or run a workflow, and print the answer."""
    options = _options_given(given)
    values = read_params(intent, workflow, params)
    if workflow is not None:
        options |= {"workflow": workflow, "params": values}
        intent = workflow_intent(workflow, values)
    assert intent is not None
    if attachments:
        options["files"] = [File(path) for path in attachments]
    if scope is not None:
        options["scope"] = parse_json("--scope", scope)
    loader = JinjaPromptLoader(prompts) if prompts else None
    joins = transport if reach else None
    async with host_with(
        files, mcp=mcp, model=model, store=store, transport=joins, prompt_loader=loader
    ) as (host, agent):
        if "previous" in options:
            previous = await host.lanes.info(await find_id(host, options["previous"]))
            options["previous"] = previous.id
            agent = host.nodes.get(Address(previous.node), agent)
        if workflow is not None:
            agent = node_with_workflow(host, workflow, node)
        elif node:
            agent = _lane_node(host, node)
        if named := _reach(host, agent, mcp, reach, follows="previous" in options):
            options["reach"] = named
        if model:  # otherwise a node or a conversation keeps its own
            options["model"] = model
        for address in reach:
            await host.router.locate(address)
        lane = await host.lanes.submit(intent, agent, **options)
        return await _attend(console, host, lane, 0, _loading(files, mcp), store)


def _options_given(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value not in (None, ())}


def _lane_node(host: Host, address: str) -> Node:
    takers = {name: node for name, node in host.nodes.items() if isinstance(node, LaneNode)}
    if Address(address) not in takers:
        raise no_node(address, takers)
    return takers[Address(address)]


def _reach(
    host: Host, agent: Node, mcp: Sequence[Path], reach: Sequence[str], *, follows: bool
) -> list[str]:
    """All that the command was given, but that a node keeps a reach of its own."""
    if follows and not (reach or mcp):
        return []  # it has that of its conversation
    if "reach" in agent.olane_defaults:
        servers = [str(node.address) for path in mcp for node in mcp_nodes(path)]
        return [*agent.olane_defaults["reach"], *servers, *reach] if servers or reach else []
    return [*(address for address, node in host.nodes.items() if not node.system_node), *reach]


@command("resume")
@click.argument("ref")
@tools_option
@mcp_option
@model_option("Go on with this model. The change is recorded.")
@store_option
@transport_option
@_prompts_option
async def resume_command(
    console: Console,
    ref: str,
    files: Sequence[Path],
    mcp: Sequence[Path],
    model: str | list[str] | None,
    store: str | None,
    transport: str,
    prompts: str | None,
) -> int:
    """Go on with a lane that waits, or whose process stopped."""
    loader = JinjaPromptLoader(prompts) if prompts else None
    async with reading_host(store) as host:
        lane = await host.lanes.load(await find_id(host, ref))
        installed = set(host.capabilities)
    async with host_with(
        files,
        mcp=mcp,
        address=lane.state.start.node,
        is_exact=True,
        store=store,
        transport=transport,
        prompt_loader=loader,
    ) as (host, _):
        lane = await host.lanes.load(lane.id)
        position = lane.position
        # What the files define is given on purpose, so it counts as the lane's own.
        own = [each for name, each in host.capabilities.items() if name not in installed]
        await host.lanes.take_over(lane.id, model=model, capabilities=own)
        return await _attend(console, host, lane, position, _loading(files, mcp), store)


@command("fork")
@click.argument("ref")
@click.option(
    "--step",
    type=int,
    metavar="N",
    help="As `olane show` numbers them. Default: keep every call that ran.",
)
@tools_option
@mcp_option
@model_option("Go on with this model.")
@_instructions_option
@_max_cycles_option
@_token_budget_option
@_cost_budget_option
@_time_budget_option
@click.option("--thread", metavar="NAME", help="Make it the latest turn of this conversation.")
@store_option
@transport_option
@_prompts_option
async def fork_command(
    console: Console,
    ref: str,
    step: int | None,
    files: Sequence[Path],
    mcp: Sequence[Path],
    store: str | None,
    transport: str,
    prompts: str | None,
    **given: Any,
) -> int:
    """Run a new lane that goes on from a step of another, and repeats no earlier call."""
    loader = JinjaPromptLoader(prompts) if prompts else None
    async with reading_host(store) as host:
        source = await host.lanes.load(await find_id(host, ref))
    start = source.state.start
    options = _options_given(given)
    options["previous"] = source.id
    options["fork"] = True if step is None else step
    async with host_with(
        files,
        mcp=mcp,
        address=start.node,
        is_exact=True,
        store=store,
        transport=transport,
        prompt_loader=loader,
    ) as (host, _):
        await _check_has_its_tools(host, source)
        lane = await host.lanes.submit(start.intent, start.node, **options)
        return await _attend(console, host, lane, 0, _loading(files, mcp), store)


async def _check_has_its_tools(host: Host, source: Lane) -> None:
    """Or a forgotten --tools would give a fork that runs, with nothing to call."""
    specs = [spec for spec in source.state.tools.values() if spec.address not in ("", CAPABILITIES)]
    for address in sorted({spec.address for spec in specs}):
        try:
            await host.router.locate(address)
            tools = host.router.registry.find(address)[0].olane_tools
        except OlaneError:
            tools = {}
        if not any(spec.address == address and spec.method in tools for spec in specs):
            raise OlaneError(
                f"Lane {source.id} had tools at {address}, and none of them is here. "
                "Give the --tools and --mcp that it ran with.",
                ErrorCode.NOT_CONFIGURED,
            )


@command("cancel")
@click.argument("ref")
@store_option
async def cancel_command(console: Console, ref: str, store: str | None) -> int:
    """Cancel a lane and its sub-lanes, wherever they run."""
    async with reading_host(store) as host:
        lane = await host.lanes.load(await find_id(host, ref))
        try:
            await asyncio.wait_for(lane.cancel(), _CANCEL_SECONDS)
        except TimeoutError:
            raise OwnershipError(
                f"The host of lane {lane.id} does not answer. It will cancel as soon as it can."
            ) from None
    if lane.status is not LaneStatus.CANCELLED:
        raise OlaneError(f"Lane {lane.id} is already {lane.status}.")
    console.report(lane.as_json(), f"Cancelled {lane.id}.")
    return 0


def _loading(files: Sequence[Path], mcp: Sequence[Path]) -> list[str]:
    """The words with which another command loads the same nodes."""
    given = {"--tools": files, "--mcp": mcp}
    return [word for option in given for path in given[option] for word in (option, str(path))]


async def _attend(
    console: Console,
    host: Host,
    lane: Lane,
    position: int,
    loading: Sequence[str],
    store: str | None,
) -> int:
    """Stay with a lane until it ends, or waits for something that cannot be asked here."""
    progress, live = Progress(console, lane), sys.stderr.isatty() and not console.as_json
    status = None
    terminated = _cancel_on_sigterm()
    try:
        while True:
            async for event in lane.events(position):
                position = event.position or position
                if live:
                    progress.show(event)
                if event.type == "status" and not console.as_json:
                    _tell_of_delays(console, event.data.waits)
            if not (lane.waiting_on and console.can_ask and await ask_on_the_spot(console, lane)):
                break
    except asyncio.CancelledError:
        if terminated.is_set():  # the host now closes, and lets running side effects finish
            resume = shlex.join(["resume", lane.id, *loading, *_store_words(store)])
            console.note(f"Stopped. Go on with: olane {resume}")
            console.report(lane.as_json(), "")
            return _TERMINATED
        console.note("")
        await lane.cancel()
        status = INTERRUPTED
    outcome = lane.as_json()
    text = "" if outcome["result"] is None else as_text(outcome["result"])
    console.report(outcome, "" if text == progress.last_text else text)
    if not console.as_json:
        await _sum_up(console, host, lane, loading, store)
    return status or {LaneStatus.COMPLETED: 0, LaneStatus.WAITING: WAITING}.get(lane.status, FAILED)


def _cancel_on_sigterm() -> asyncio.Event:
    terminated = asyncio.Event()
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
        loop.call_soon_threadsafe(terminated.set)
        loop.call_soon_threadsafe(task.cancel)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, terminate)
    return terminated


def _store_words(store: str | None) -> list[str]:
    return ["--store", redacted_message(store)] if store else []


def _tell_of_delays(console: Console, waits: Sequence[Wait]) -> None:
    for wait in waits:
        if wait.kind in ("model", "turn"):
            console.note(describe_wait(wait), fg="yellow")


async def _sum_up(
    console: Console, host: Host, lane: Lane, loading: Sequence[str], store: str | None
) -> None:
    where = _store_words(store)
    if lane.status is LaneStatus.WAITING:
        console.note(f"Lane {lane.id} is waiting.")
        console.note(await next_steps(host, lane, where, loading))
        return
    if lane.status is LaneStatus.FAILED:
        console.note(f"Error: {lane.error}", fg="red")
    if lane.status is LaneStatus.FAILED and lane.cycles:
        go_on = ["fork", lane.id, *_to_go_on(lane), *loading, *where]
        console.note(f"A failed lane does not resume. To carry on: olane {shlex.join(go_on)}")
    used = count(lane.usage.total_tokens, "token")
    if lane.cost:
        used += f", {dollars(lane.cost)}"
    console.note(
        f"{lane.status}, {count(lane.cycles, 'cycle')}, {used}: "
        f"olane show {shlex.join([lane.cid, *where])}",
        dim=True,
    )


def _to_go_on(lane: Lane) -> list[str]:
    """The options with which the fork of a failed lane gets further, in the same conversation."""
    words = ["--thread", lane.thread] if lane.thread else []
    if lane.state.last_status.reason == "max_cycles":
        words += ["--max-cycles", str(lane.max_cycles * 3)]
    return words
