"""How long Chromium takes to show a lane of 1,000 steps, and a store of 100,000 lanes.

It needs the extra `view`, playwright, and chromium on PATH.
"""

import asyncio
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import libipld
from playwright.async_api import async_playwright

from harness import Targets
from olane import Host, LaneNode, tool
from olane.kit import Batch
from olane.plugins.viewer import page_html
from olane.testing import ScriptedModel

LANES, STEPS, TURNS = 100_000, 1001, 5
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@tool(read_only=True)
async def look_up(number: int) -> dict[str, object]:
    return {"number": number, "text": "A line of a result. " * 50}


async def fill(host):
    """Every lane is a real one. They run in memory and are copied, which is quicker."""
    async with Host(store="memory:", model=ScriptedModel(["Done."])) as source:
        node = await source.start(LaneNode("o://shop"))
        for first in range(0, LANES - 1, 1000):
            numbers = range(first, min(first + 1000, LANES - 1))
            lanes = [await node.run(f"Where is order A{number:06}?") for number in numbers]
            await host.store.restore([await whole(source.store, lane) for lane in lanes])
            await source.lanes.erase([lane.id for lane in lanes])
    node = await host.start(LaneNode("o://shop", tools=[look_up]))
    model = ScriptedModel([*([("look_up", {"number": n})] for n in range(STEPS // 2)), "Done."])
    model.context_tokens = 10**9
    return await node.run("Look them all up.", model=model, max_cycles=STEPS)


async def whole(store, lane):
    blocks = await store.read(lane.id)
    links = filter(None, (libipld.decode_dag_cbor(data).get("setup") for _, data in blocks))
    return Batch(
        lane.id, 0, blocks, {cid: await store.read_shared(cid) for cid in links}, lane.info
    )


async def seconds_to_open(page, url, rows, count):
    """From the request to the first frame after the load event: the first time, and the median."""
    times = []
    for _ in range(TURNS):
        await page.goto("about:blank")
        began = time.perf_counter()
        await page.goto(url)
        await page.evaluate(PAINTED)
        times.append(time.perf_counter() - began)
        assert await page.locator(rows).count() == count
    return times[0], statistics.median(times)


async def main(folder):
    async with Host() as host:
        lane = await fill(host)
        assert (lane.cycles, (await host.store.usage())["lanes"]) == (STEPS, LANES)
        (saved := folder / "lane.html").write_text(await page_html(host, lane.id), "utf-8")
    command = sys.executable, "-m", "olane.plugins.cli", "view", "--json"
    viewer = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    targets = Targets()
    try:
        url = json.loads(await viewer.stdout.readline())["url"]
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page()
            for what, *where in [
                (f"a store of {LANES:,} lanes", url, "td.wide", 50),
                (
                    "the failed ones among them, of which there is none",
                    f"{url}?status=failed",
                    ".empty",
                    1,
                ),
                (f"a lane of {STEPS:,} steps, served", f"{url}lanes/{lane.id}", ".cycle", STEPS),
                ("the same, saved", saved.as_uri(), ".cycle", STEPS),
            ]:
                first, median = await seconds_to_open(page, *where)
                targets.at_most(f"seconds to open {what} (the first time {first:.2f})", median, 1)
            _, median = await seconds_to_open(page, f"{url}?q=A000000", "td.wide", 1)
            print(f"       seconds to search them all for the oldest: {median:.2f}")
            await browser.close()
    finally:
        viewer.terminate()
        await viewer.wait()
    return targets


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OLANE_HOME"] = folder
        os.environ.pop("OLANE_STORE", None)
        targets = asyncio.run(main(Path(folder)))
    targets.finish()
