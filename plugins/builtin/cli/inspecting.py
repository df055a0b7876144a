"""Looking at lanes and plugins."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from importlib.metadata import entry_points
from typing import Any

import click
from attrs import asdict, evolve

from olane import Host, Lane, LaneStatus, OlaneError
from olane.kit import (
    ANY_SCOPE,
    Costs,
    LaneInfo,
    load_payload,
    logger,
    model_names,
    one_line,
    redacted_message,
    signal_record,
    to_json,
    why_held,
)
from olane.plugins import restore
from olane.plugins.cli import _costs, _facts, _stats
from olane.plugins.cli.answering import describe_wait, next_steps
from olane.plugins.cli.main import load_command
from olane.plugins.cli.support import (
    Console,
    NoStoreError,
    as_text,
    command,
    find_id,
    is_uuid,
    parse_json,
    reading_host,
    store_option,
    table,
)
from olane.plugins.prices import how_to_get_prices
from olane.records import Signal

_DAY = click.DateTime(["%Y-%m-%d"])
_HOLD_ACTIONS = {"hold": "held", "release": "released"}  # by how the id of a signal starts


def local_time(ms: int) -> str:
    return f"{datetime.fromtimestamp(ms / 1000):%Y-%m-%d %H:%M}"


@command("lanes")
@click.option(
    "--status", type=click.Choice([each.value for each in LaneStatus], case_sensitive=False)
)
@click.option("--scope", metavar="JSON", help="Only the lanes of this scope.")
@click.option("--thread", metavar="NAME", help="Only the turns of this thread.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help="Default: 20, or 1,000 with --stats.",
)
@click.option("--held", is_flag=True, help="Only those that are held after a restore.")
@click.option("--stats", is_flag=True, help="Show costs, common paths, cycles and failure rates.")
@click.option("--since", type=_DAY, metavar="DAY", help="Show only costs, from this day (UTC) on.")
@click.option("--until", type=_DAY, metavar="DAY", help="Show only costs, up to and with this day.")
@store_option
async def lanes_command(
    console: Console,
    status: str | None,
    scope: str | None,
    thread: str | None,
    limit: int | None,
    held: bool,
    stats: bool,
    since: datetime | None,
    until: datetime | None,
    store: str | None,
) -> None:
    """List stored lanes, newest first."""
    wanted = ANY_SCOPE if scope is None else parse_json("--scope", scope)
    is_of_all_lanes = not (status or thread or held)
    if since or until:
        if limit or not is_of_all_lanes:
            raise click.UsageError("--since and --until total all lanes, or those of a --scope.")
        first = since.date() if since else None
        last = until.date() if until else None
        async with reading_host(store) as host:
            totals = await host.lanes.costs(since=first, until=last, scope=wanted)
        _report_stats(console, None, totals)
        return
    limit = limit or (1000 if stats else 20)
    try:
        async with reading_host(store) as host:
            if held:
                found = await restore.held(host, scope=wanted)
                found = [info for info in found if status in (None, info.status)]
                found = [info for info in found if thread in (None, info.thread)]
            else:
                found = await host.lanes.list(
                    status=status, scope=wanted, thread=thread, limit=limit + 1
                )
                found = [await _with_its_hold(host, info) for info in found]
            figures = await _stats.gather(host, found[:limit]) if stats else None
            costs = await host.lanes.costs(scope=wanted) if stats and is_of_all_lanes else None
            is_a_table = not (stats or console.as_json)
            replies = await _awaited_replies(host, found[:limit]) if is_a_table else []
    except NoStoreError as error:
        console.report([], "")
        console.note(error.message)
        return
    if figures:
        _report_stats(console, figures, costs)
    else:
        _report_list(console, found[:limit], replies)
    if len(found) > limit:
        what = "Paths and tools are those of" if figures else "These are"
        console.note(f"{what} the newest {limit}. --limit shows more.", dim=True)


def _report_list(console: Console, lanes: Sequence[LaneInfo], notes: Sequence[str]) -> None:
    rows = [("ID", "STARTED", "STATUS", "CYCLES", "TOKENS", "COST", "INTENT"), *map(_row, lanes)]
    text = "\n\n".join([table(rows), *_blocked(lanes), *notes]) if lanes else "No lanes."
    console.report([_as_json(info) for info in lanes], text)


def _as_json(info: LaneInfo) -> dict[str, Any]:
    data = asdict(info) | {"scope": load_payload(info.scope)}
    del data["spending"]
    return data | {"cost": None if info.cost is None else f"{info.cost:f}"}


def _report_stats(console: Console, figures: dict[str, Any] | None, costs: Costs | None) -> None:
    tables = _stats.as_rows(figures) if figures else []
    data = dict(figures or {})
    if costs:
        tables += _costs.as_rows(costs)
        data["costs"] = costs.as_json()
    console.report(data, "\n\n".join(map(table, tables)))
    if costs and costs.total.unpriced and not console.as_json:
        console.note(f"Some requests were recorded with no price. {how_to_get_prices()}", dim=True)


async def _with_its_hold(host: Host, info: LaneInfo) -> LaneInfo:
    """An answer clears `blocked` until a host tries the lane, and leaves a hold as it is."""
    if info.blocked or info.status.ended or not info.signalled:
        return info
    return evolve(info, blocked=why_held(await host.store.signals(info.id)))


def _blocked(lanes: Sequence[LaneInfo]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for info in lanes:
        if info.blocked:
            by_reason.setdefault(info.blocked, []).append(_short_id(info))
    return [
        f"{', '.join(ids)} cannot go on: {one_line(why, 2000)}" for why, ids in by_reason.items()
    ]


async def _awaited_replies(host: Host, lanes: Sequence[LaneInfo]) -> list[str]:
    """So that nobody takes these for lanes that wait for a person."""
    by_reason: dict[str, list[str]] = {}
    for info in lanes:
        if info.status is LaneStatus.WAITING and info.due and not info.blocked:
            with suppress(OlaneError):  # it is damaged, or was deleted meanwhile
                for wait in (await host.lanes.load(info.id)).waiting_on:
                    if wait.kind == "reply":
                        by_reason.setdefault(describe_wait(wait), []).append(_short_id(info))
    return [f"{', '.join(ids)}: {why}" for why, ids in by_reason.items()]


def _short_id(info: LaneInfo) -> str:
    """The start of a UUID is enough to name it. An id that the user chose is shown whole."""
    return info.id[:13] if is_uuid(info.id) else info.id


def _row(info: LaneInfo) -> tuple[str, ...]:
    return (
        _short_id(info),
        local_time(info.created),
        f"{info.status} (blocked)" if info.blocked else info.status,
        str(info.cycles),
        f"{info.tokens:,}",
        _costs.dollars(info.cost),
        one_line(info.intent, 60),
    )


@command("show")
@click.argument("ref")
@store_option
async def show_command(console: Console, ref: str, store: str | None) -> None:
    """Print a lane's steps and result. With --json, nothing is shortened."""
    async with reading_host(store) as host:
        lane = await host.lanes.load(await find_id(host, ref))
        signals = await _signals(host, lane)
        where = ["--store", redacted_message(store)] if store else []
        waits = ""
        info = await _with_its_hold(host, await host.lanes.info(lane.id))
        blocked = lane.blocked or info.blocked
        if lane.status is LaneStatus.WAITING or blocked:
            waits = await next_steps(host, lane, where, ["--tools", "FILE.py"])
    answers = _answers(lane, signals)
    holds = _holds(signals)
    start = lane.state.start
    data = lane.as_json() | {
        name: getattr(start, name) for name in ("intent", "context", "node", "parent")
    }
    data |= {"model": lane.state.model, "answers": answers} | _facts.as_json(lane.state)
    if holds:
        data["holds"] = holds
    if blocked:
        data["blocked"] = blocked
    console.report(
        data | {"scope": lane.scope},
        lambda: "\n\n".join(
            filter(
                None,
                (
                    _heading(lane),
                    _trace(lane),
                    _answers_text(answers),
                    _holds_text(holds),
                    _answer(lane),
                    waits,
                ),
            )
        ),
    )


def _heading(lane: Lane) -> str:
    info, usage = lane.info, lane.usage
    cached = f" ({usage.cache_read_tokens:,} from the cache)" if usage.cache_read_tokens else ""
    below = lane.state.sub_lane_tokens
    of_sub_lanes = f", of which {below:,} in sub-lanes" if below else ""
    facts = {
        "Lane": lane.id,
        "CID": lane.cid,
        "Started": local_time(info.created),
        "Node": info.node,
        "Scope": info.scope if lane.scope is not None else None,
        "Model": lane.state.model,
        "Answered": _models_that_answered(lane),
        "At first": lane.state.start.model if lane.state.model_was_changed else None,
        "Tokens": f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out{of_sub_lanes}",
        "Cost": _costs.cost_of(lane),
    }
    rows = [*facts.items(), *_facts.as_rows(lane)]
    return table([(name, one_line(value, 400)) for name, value in rows if value])


def _models_that_answered(lane: Lane) -> str:
    """For a fallback order, with the number of turns that each took."""
    if len(model_names(lane.state.model)) == 1:
        return ""
    turns = Counter(step.reply.model for step in lane.state.steps if step.reply)
    return ", ".join(f"{name} ({number})" for name, number in turns.items())


def _trace(lane: Lane) -> str:
    if lane.state.start.params is None:
        return lane.get_execution_trace()
    return _facts.workflow_trace(lane.state)


async def _signals(host: Host, lane: Lane) -> list[Signal]:
    """The store has an answer before the lane resumes and records it."""
    stored = map(signal_record, await host.store.signals(lane.id))
    signals = {signal.id: signal for signal in stored} | lane.state.signals
    return list(signals.values())


def _answers(lane: Lane, signals: Sequence[Signal]) -> list[dict[str, Any]]:
    waits = lane.state.waits
    return [
        {"call": waits[s.id].call, "answer": load_payload(s.value), "by": s.by, "at": s.at}
        for s in signals
        if s.id in waits
    ]


def _answers_text(answers: Sequence[dict[str, Any]]) -> str:
    lines = []
    for each in answers:
        answer = one_line(to_json(each["answer"]))
        lines.append(f"Call {each['call']} was answered{_who_and_when(each)}: {answer}")
    return "\n".join(lines)


def _holds(signals: Sequence[Signal]) -> list[dict[str, Any]]:
    found = []
    for signal in signals:
        if action := _HOLD_ACTIONS.get(signal.id.partition(":")[0]):
            found.append({"action": action, "by": signal.by, "at": signal.at})
    return found


def _holds_text(holds: Sequence[dict[str, Any]]) -> str:
    return "\n".join(f"It was {each['action']}{_who_and_when(each)}." for each in holds)


def _who_and_when(signal: dict[str, Any]) -> str:
    who = f" by {one_line(signal['by'], 80)}" if signal["by"] else ""
    when = f" at {local_time(signal['at'])}" if signal["at"] else ""
    return who + when


def _answer(lane: Lane) -> str:
    result = lane.result if lane.status.ended else None
    return "" if result is None else as_text(result)


@command("replay")
@click.argument("ref")
@store_option
async def replay_command(console: Console, ref: str, store: str | None) -> None:
    """Check a lane's hashes and print the result that it recorded. Nothing runs."""
    async with reading_host(store) as host:
        lane = await host.lanes.replay(await find_id(host, ref))
    console.report(
        lane.as_json(), _answer(lane) or f"The lane is {lane.status}. {lane.error or ''}".rstrip()
    )


@command("plugins")
async def plugins_command(console: Console) -> None:
    """List the installed plugins, and why any failed to load."""
    logger.setLevel("ERROR")  # the table has what would be logged
    host = reading_host("memory:")
    faults = [*_broken_commands(host), *_misplaced()]
    try:
        async with host:  # some faults show only when a hook is called
            pass
    except OlaneError:
        if not any(each.error for each in host.plugins):
            raise
    found = [*map(asdict, host.plugins)]
    found += ({"name": n, "source": s, "hooks": [], "error": error} for n, s, error in faults)
    rows = [
        (
            each["name"],
            each["source"],
            one_line(f"FAILED: {each['error']}") if each["error"] else ", ".join(each["hooks"]),
        )
        for each in found
    ]
    console.report(found, table([("NAME", "SOURCE", "HOOKS"), *rows]))


def _broken_commands(host: Host) -> Iterator[tuple[str, str, str]]:
    for name, source in host.commands().items():
        try:
            load_command(source)
        except Exception as error:
            yield (
                f"olane {name}",
                source if isinstance(source, str) else "",
                redacted_message(error),
            )


def _misplaced() -> Iterator[tuple[str, str, str]]:
    installed = entry_points()
    for group in sorted(installed.groups):
        if group != "olane" and group.lower().startswith("olane"):
            for entry in installed.select(group=group):
                yield entry.name, entry.value, f"Its group is {group!r}, and must be 'olane'."
