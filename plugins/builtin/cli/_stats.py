"""`olane lanes --stats`."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from olane import Host
from olane.kit import LaneInfo, LaneState, one_line
from olane.plugins.capabilities.learned_paths import path_of


async def gather(host: Host, lanes: Sequence[LaneInfo]) -> dict[str, Any]:
    """Figures for the lanes that have ended, in all, by path and by tool.

    A lane's tokens are its own, without its sub-lanes', so each token is in the totals once.
    """
    ended = [info for info in lanes if info.status.ended]
    by_path: dict[tuple[str, ...], list[LaneInfo]] = {}
    calls, errors, reasons = Counter[str](), Counter[str](), Counter[str]()
    for info in ended:
        state = (await host.lanes.replay(info.id)).state
        path = [state.start.workflow] if state.start.workflow else _methods(state)
        by_path.setdefault((info.node, *path), []).append(info)
        reasons.update([state.last_status.reason or "error"] * (info.status == "failed"))
        for call in state.calls.values():
            if call.attempt and call.result:
                name = f"{call.attempt.address}/{call.attempt.method}"
                calls[name] += 1
                errors[name] += call.result.error is not None
    common = sorted(by_path.items(), key=lambda each: -len(each[1]))[:10]
    return _figures(ended) | {
        "failures": dict(reasons.most_common()),
        "paths": [{"node": path[0], "path": path[1:], **_figures(group)} for path, group in common],
        "tools": [
            {"tool": name, "calls": n, "failure_rate": errors[name] / n}
            for name, n in calls.most_common(10)
        ],
    }


def _methods(state: LaneState) -> list[str]:
    return [method for _, method in path_of(state)]


def _figures(lanes: Sequence[LaneInfo]) -> dict[str, Any]:
    return {
        "lanes": len(lanes),
        "failure_rate": sum(info.status == "failed" for info in lanes) / (len(lanes) or 1),
        "median_cycles": statistics.median([info.cycles for info in lanes] or [0]),
        "median_tokens": statistics.median([info.tokens for info in lanes] or [0]),
        "tokens": sum(info.tokens for info in lanes),
    }


def as_rows(stats: dict[str, Any]) -> list[list[Sequence[str]]]:
    def row(each: dict[str, Any], label: str) -> Sequence[str]:
        numbers = each["lanes"], each["median_cycles"], each["median_tokens"], each["tokens"]
        return (
            *(f"{number:,.0f}" for number in numbers),
            f"{each['failure_rate']:.0%}",
            one_line(label, 100),
        )

    paths = [
        row(each, f"{each['node']}: {' > '.join(each['path']) or 'no tool'}")
        for each in stats["paths"]
    ]
    tools = [
        (f"{each['calls']:,}", f"{each['failure_rate']:.0%}", one_line(each["tool"]))
        for each in stats["tools"]
    ]
    failures = [(f"{count:,}", one_line(reason)) for reason, count in stats["failures"].items()]
    tables: list[list[Sequence[str]]] = [
        [
            (
                "LANES",
                "CYCLES",
                "TOKENS",
                "ALL TOKENS",
                "FAILED",
                "PATH (cycles and tokens are medians)",
            ),
            row(stats, "all"),
            *paths,
        ],
        [("CALLS", "FAILED", "TOOL"), *tools],
        [("LANES", "FAILED BECAUSE OF"), *failures],
    ]
    return [rows for rows in tables if len(rows) > 1]
