"""Olane beside the fastest peer on each measure, in one run. A whole run redraws the chart.

Name measures to run only those: round, durable, workflow, sdk, together, together_durable, start.
"""

import subprocess
import sys
from pathlib import Path

import chart
from harness import Targets, compare

HERE = Path(__file__).parent
TOGETHER = {"mode": "together", "rounds": 5, "latency": 0.05}
DURABLE = {"durable": True, "padding": 2000}
targets, rows = Targets(), []


def against(peer, title, figure, unit, target, settings, *, turns=5, **more):
    """Entries in `more` whose names start with the peer's are its other ways; the best counts."""
    name = peer.lower()
    found = compare({name: (name, settings), "olane": ("olane", settings), **more}, turns)
    theirs = min(figures[figure] for label, figures in found.items() if label.startswith(name))
    print(f"{title}: {peer} {theirs:,.2f} {unit}, Olane {found['olane'][figure]:,.2f} {unit}")
    targets.at_least(f"{title}, against {peer}", theirs / found["olane"][figure], target)
    rows.append((title, peer, theirs, found["olane"][figure], unit))
    return found


def round():
    sync = {"sync_tool": True}
    more = {
        "long": ("olane", {"rounds": 1000}),
        "sync": ("olane", sync),
        "their_sync": ("agno", sync),
    }
    found = against("agno", "A round in memory", "round_us", "µs", 4, {}, **more)
    cost = {label: figures["round_us"] for label, figures in found.items()}
    targets.at_most("A round at 1,000 rounds, against 100", cost["long"] / cost["olane"], 1.2)
    print(f"With a sync tool: agno {cost['their_sync']:.0f} µs, Olane {cost['sync']:.0f} µs")
    targets.at_least("With a sync tool, against agno", cost["their_sync"] / cost["sync"], 2)


def durable():
    against(
        "DBOS",
        "A durable round on SQLite",
        "round_us",
        "µs",
        4,
        DURABLE,
        dbos_sync=("dbos", DURABLE | {"sync_tool": True}),
    )


def workflow():
    """A step of DBOS runs again if a crash cuts it off, so its equal is an idempotent tool."""
    steps = DURABLE | {"workflow": True, "idempotent": True}
    more = {
        "dbos_sync": ("dbos", steps | {"sync_tool": True}),
        "once": ("olane", steps | {"idempotent": False}),
    }
    found = against("DBOS", "A workflow's step on SQLite", "round_us", "µs", 4, steps, **more)
    theirs = min(found[label]["round_us"] for label in ("dbos", "dbos_sync"))
    targets.at_least("A step that runs at most once", theirs / found["once"]["round_us"], 4)


def sdk():
    with subprocess.Popen(
        [sys.executable, HERE / "counting_server.py"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().strip()
            against(
                "agno", "CPU a round through the Anthropic SDK", "cpu_us", "µs", 2, {"url": url}
            )
        finally:
            server.kill()


def together():
    found = against("agno", "1,000 lanes at once in memory", "seconds", "s", 3, TOGETHER)
    theirs, ours = (found[name]["peak_mb"] for name in ("agno", "olane"))
    targets.at_most(f"Their peak memory, {ours:.0f} MB against {theirs:.0f}", ours / theirs, 1)


def together_durable():
    against(
        "LangGraph",
        "1,000 lanes at once on SQLite",
        "seconds",
        "s",
        20,
        TOGETHER | DURABLE,
        turns=3,
    )


def start():
    found = against(
        "agno", "Import and construct", "ready_ms", "ms", 2, {"mode": "start", "rounds": 1}, turns=9
    )
    print(
        "The first run then takes: agno {:.0f} ms, Olane {:.0f} ms".format(
            *(found[name]["first_run_ms"] for name in ("agno", "olane"))
        )
    )


MEASURES = {
    each.__name__: each
    for each in (round, durable, workflow, sdk, together, together_durable, start)
}
for name in sys.argv[1:] or MEASURES:
    MEASURES[name]()
if not sys.argv[1:]:
    (HERE.parent / "docs" / "benchmarks.svg").write_text(chart.draw(rows), encoding="utf-8")
targets.finish()
