"""Verifying, moving, rerunning and deleting lanes."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from attrs import asdict
from msgspec import structs

from olane import ErrorCode, Host, OlaneError, StoreError
from olane.kit import scope_text
from olane.plugins import retention
from olane.plugins.cli._person import check_is_a_person
from olane.plugins.cli.support import (
    FAILED,
    Console,
    command,
    count,
    find_id,
    is_uuid,
    parse_age,
    parse_json,
    reading_host,
    store_option,
)
from olane.plugins.cli.threads import check_thread_exists
from olane.plugins.cli.toolbox import host_with, mcp_option, tools_option
from olane.plugins.rerun import rerun
from olane.records import Attempt

_NOTHING = retention.Erased([], [], [])
_max_bytes_option = click.option(
    "--max-bytes",
    type=int,
    default=2**30,
    metavar="N",
    help="The largest file to read. Default: 1 GiB.",
)


@command("verify")
@click.argument("ref")
@_max_bytes_option
@store_option
async def verify_command(console: Console, ref: str, max_bytes: int, store: str | None) -> None:
    """Check every hash and link of a stored lane, or of a FILE.car."""
    from olane.plugins import archive

    done = None
    if not ref.lower().endswith(".car"):
        async with reading_host(store) as host:
            if not os.path.isfile(ref) or await host.store.info(ref):  # noqa: ASYNC240, PTH113
                done = await archive.verify(host, await find_id(host, ref))
    done = done or await archive.verify_file(ref, max_bytes=max_bytes)
    console.report(
        asdict(done),
        f"Verified {done.cid}: {count(len(done.lanes), 'lane')}, {count(done.blocks, 'block')}.",
    )


@command("export")
@click.argument("ref")
@click.argument("file", metavar="FILE.car")
@store_option
async def export_command(console: Console, ref: str, file: str, store: str | None) -> None:
    """Write a lane, its sub-lanes and the lanes that it follows to a CAR file."""
    from olane.plugins import archive

    async with reading_host(store) as host:
        done = await archive.export_lane(host, await find_id(host, ref), file)
    console.report(
        asdict(done), f"Exported {done.cid}: {count(len(done.lanes), 'lane')} in {file}."
    )


@command("import")
@click.argument("file", metavar="FILE.car")
@click.option("--threads", is_flag=True, help="Put its turns back in their thread.")
@_max_bytes_option
@store_option
async def import_command(
    console: Console, file: str, threads: bool, max_bytes: int, store: str | None
) -> None:
    """Verify a CAR file and store its lanes."""
    from olane.plugins import archive

    async with Host(store=store, adopt=False) as host:
        done = await archive.import_lanes(host, file, threads=threads, max_bytes=max_bytes)
    console.report(asdict(done), f"Imported {done.cid}: {count(len(done.lanes), 'lane')}.")


@command("rerun")
@click.argument("ref")
@tools_option
@mcp_option
@click.option("--yes", is_flag=True, help="Repeat side effects without asking.")
@store_option
async def rerun_command(
    console: Console,
    ref: str,
    files: Sequence[Path],
    mcp: Sequence[Path],
    yes: bool,
    store: str | None,
) -> int:
    """Make a lane's calls again, without a model, and name the first result that differs."""

    if yes:
        check_is_a_person()

    async def confirm(call: Attempt) -> bool:
        question = f"Call {call.method}() at {call.address} again, with {call.arguments}?"
        return yes or (console.can_ask and await console.choose(question, "yes", "no") == "yes")

    async with reading_host(store) as host:
        info = await host.lanes.info(await find_id(host, ref))
    opening = host_with(files, mcp=mcp, address=info.node, is_exact=True, store=store)
    async with opening as (host, _):
        done = await rerun(host, info.id, confirm=confirm)
    data = {
        "id": done.lane.id,
        "matched": [call.call for call in done.matched],
        "skipped": [call.call for call in done.skipped],
        "difference": done.difference
        and asdict(done.difference) | {"call": structs.asdict(done.difference.call)},
    }
    skipped = [
        f"Skipped call {call.call}, {call.method}(), which needs a yes." for call in done.skipped
    ]
    console.report(
        data,
        "\n".join(
            [
                f"{count(len(done.matched), 'call')} gave the same result.",
                *skipped,
                str(done.difference or ""),
            ]
        ).rstrip(),
    )
    return FAILED if done.difference else 0


@command("delete")
@click.argument("ref", required=False)
@click.option("--thread", metavar="NAME", help="Delete all the turns of this thread instead.")
@click.option("--scope", metavar="JSON", help="The thread's scope, if it has one.")
@click.option("--cascade", is_flag=True, help="Delete the lanes that continue it, too.")
@store_option
async def delete_command(
    console: Console,
    ref: str | None,
    thread: str | None,
    scope: str | None,
    cascade: bool,
    store: str | None,
) -> None:
    """Erase a lane or a thread, with its sub-lanes and its reruns."""
    if (ref is None) == (thread is None) or (ref is not None and scope is not None):
        raise click.UsageError("Give either a lane, or --thread with any --scope that it has.")
    async with reading_host(store) as host:
        if thread is None:
            ids = await _delete_lane(host, ref or "", cascade)
        else:
            wanted = parse_json("--scope", scope or "null")
            await check_thread_exists(host, thread, wanted)
            ids = await retention.delete_thread(host, thread, scope=wanted, cascade=cascade)
    console.report({"deleted": ids}, f"Deleted {count(len(ids), 'lane')}.")


async def _delete_lane(host: Host, ref: str, cascade: bool) -> Sequence[str]:
    try:
        return await retention.delete(host, await _ref_to_delete(host, ref), cascade=cascade)
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        hint = "`olane lanes` lists them. If a delete was cut off, it is now finished."
        raise OlaneError(f"{error.message} {hint}", ErrorCode.NOT_FOUND) from None


async def _ref_to_delete(host: Host, ref: str) -> str:
    """One that names no lane is passed on as it is, since its delete may have been cut off.

    An id that the user chose must be whole, or deleting `order-1` twice would take `order-12`.
    """
    ref = ref.strip()
    spellings = (ref, ref.lower())
    try:
        lane_id = await find_id(host, ref)
    except OlaneError as error:
        starting_so = await host.lanes.list(prefix=ref, limit=2)
        is_ambiguous = any(is_uuid(info.id) or info.cid.startswith(ref) for info in starting_so)
        if isinstance(error, StoreError) or is_ambiguous:
            raise
        return ref
    is_cut_short = lane_id not in spellings and lane_id.startswith(spellings)
    return ref if is_cut_short and not is_uuid(lane_id) else lane_id


@command("prune")
@click.option(
    "--older-than", default="30d", show_default=True, metavar="AGE", help="Such as 12h, 30d or 2w."
)
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@store_option
async def prune_command(
    console: Console, older_than: str, dry_run: bool, store: str | None
) -> None:
    """Erase the lanes that ended long ago."""
    age = parse_age(older_than)
    async with reading_host(store) as host:
        ids = await retention.prune(host, age, dry_run=dry_run)
    console.report(
        {"deleted": ids, "dry_run": dry_run},
        f"{'Would delete' if dry_run else 'Deleted'} {count(len(ids), 'lane')}.",
    )


@command("erase")
@click.option("--scope", required=True, metavar="JSON", help="null is the scope of unscoped lanes.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@store_option
async def erase_command(
    console: Console, scope: str, dry_run: bool, yes: bool, store: str | None
) -> None:
    """Erase all of a scope: its lanes, even unfinished ones, values, settings and schedules."""
    wanted = parse_json("--scope", scope)
    async with reading_host(store) as host:
        if not (dry_run or yes):
            planned = await retention.erase_scope(host, wanted, dry_run=True)
            await _explain_if_nothing_matched(console, host, wanted, planned)
            found = _summary(planned)
            question = f"Erase {found} for good?"
            if not (console.can_ask and await console.choose(question, "yes", "no") == "yes"):
                message = f"Nothing was erased. To erase {found}, add --yes."
                raise OlaneError(message, ErrorCode.INVALID_STATE)
        erased = await retention.erase_scope(host, wanted, dry_run=dry_run)
        if dry_run or yes:
            await _explain_if_nothing_matched(console, host, wanted, erased)
    console.report(
        asdict(erased) | {"dry_run": dry_run},
        f"{'Would erase' if dry_run else 'Erased'} {_summary(erased)}.",
    )


async def _explain_if_nothing_matched(
    console: Console, host: Host, scope: Any, found: retention.Erased
) -> None:
    """It is an error only if the string of that spelling does match, since a repeat must pass."""
    if found != _NOTHING:
        return
    text = scope_text(scope)
    message = f"No lane, schedule or value has the scope {text}."
    if await retention.erase_scope(host, text, dry_run=True) != _NOTHING:
        raise OlaneError(
            f"{message} Some have the string {scope_text(text)}, whose quotes a shell removes. "
            f"For those, write --scope {shlex.quote(scope_text(text))}.",
            ErrorCode.NOT_FOUND,
        )
    console.note(
        f"{message} It may be erased already, or be in another store. A scope must match whole "
        "and in type, and `olane lanes --json` shows each lane's."
    )


def _summary(erased: retention.Erased) -> str:
    lanes = count(len(erased.lanes), "lane")
    schedules = count(len(erased.schedules), "schedule")
    return f"{lanes}, {schedules} and {count(len(erased.values), 'value')}"
