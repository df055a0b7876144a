"""The extra memory of a lane with a 20 MB file: the real Anthropic SDK, on SQLite. Linux only.

Each figure is from a fresh process. It first runs the same lane with a tiny file, and then takes
the kernel's peak RSS during the real one, less the RSS before the file was read.
"""

import asyncio
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

from harness import Targets
from olane import File, Host, LaneNode, tool
from olane.plugins.models.anthropic import AnthropicModel

SIZE, ROUNDS, TURNS = 20 * 2**20, 10, 3
CASES = ("in the intent", "from a tool", "in a thread of 5 turns")


def memory(name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def reset_the_peak():
    Path("/proc/self/clear_refs").write_text("5")


async def run_lane(host, http, case, path):
    @tool(read_only=True)
    def add(a: int, b: int) -> str | list[str | File]:
        total = f"total {a + b};"
        return [total, File(path)] if case == "from a tool" and a == 0 else total

    sent = []

    async def note(request):
        sent.append(int(request.headers["content-length"]))

    http.event_hooks["request"] = [note]
    node = await host.start(LaneNode(f"o://{path.stem}", tools=[add], max_cycles=2 * ROUNDS + 1))
    files = [] if case == "from a tool" else [File(path)]
    lane = await node.run(f"Count to {ROUNDS}", files=files, thread=path.stem)
    for _ in range(4 if "thread" in case else 0):
        lane = await node.run("And now?", thread=path.stem)
    assert lane.result == f"Counted to {ROUNDS}.", lane.result
    assert len(sent) > ROUNDS
    assert min(sent[1:]) > path.stat().st_size * 4 // 3, "the file must be in each request"
    await host.stop(node)


async def measure(case, url, folder):
    http = DefaultAsyncHttpxClient()
    async with AsyncAnthropic(base_url=url, api_key="unused", http_client=http) as client:
        store = f"sqlite:///{folder / f'{os.getpid()}.db'}"
        async with Host(model=AnthropicModel(client=client), store=store) as host:
            await run_lane(host, http, case, folder / "tiny.pdf")
            reset_the_peak()
            before = memory("VmRSS")
            await run_lane(host, http, case, folder / "large.pdf")
            return memory("VmHWM") - before


def main():
    targets = Targets()
    serving = [sys.executable, Path(__file__).with_name("counting_server.py")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = server.stdout.readline().strip()
            for name, size in (("tiny", 100), ("large", SIZE)):
                Path(folder, f"{name}.pdf").write_bytes(b"%PDF-1.7\n" + os.urandom(size - 9))
            for case in CASES:
                command = [sys.executable, __file__, case, url, folder]
                peaks = [int(subprocess.check_output(command)) for _ in range(TURNS)]
                peak = statistics.median(peaks)
                print(f"A file {case}: {peak / 2**20:.0f} MiB more at the peak")
                targets.at_most(f"A file {case}, over its size", peak / SIZE, 5)
        finally:
            server.terminate()
    targets.finish()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(asyncio.run(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3]))))
    else:
        main()
