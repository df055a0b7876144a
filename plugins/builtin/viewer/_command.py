"""The command."""

import os
from pathlib import Path

import click

from olane import ErrorCode, OlaneError
from olane.plugins.cli.support import (
    Console,
    command,
    find_id,
    reading_host,
    store_option,
    until_stopped,
)
from olane.plugins.viewer import page_html, serve


@command("view")
@click.argument("ref", required=False)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Write the lane as one self-contained page, and serve nothing.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free one.")
@store_option
async def view_command(
    console: Console, ref: str | None, out: Path | None, port: int, store: str | None
) -> None:
    """Look at lanes in a browser, as they run, and answer the calls that wait."""
    if out and ref is None:
        raise OlaneError("--out needs a lane: olane view REF --out FILE.html")
    async with reading_host(store) as host:
        lane = "" if ref is None else await find_id(host, ref)
        if out:
            _write(out, await page_html(host, lane))
            return console.report({"id": lane, "file": str(out)}, f"Wrote {out}")
        async with serve(host, port) as url:
            url += lane and f"lanes/{lane}"
            console.note("Whoever has this URL can approve calls. Ctrl-C stops.", dim=True)
            return await until_stopped(lambda: console.report({"url": url}, url))


def _write(path: Path, page: str) -> None:
    """Owner-only, as the store is."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page.encode())
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS) from error
