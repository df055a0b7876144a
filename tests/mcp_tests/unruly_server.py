"""An MCP server, written without the SDK so that it can misbehave. Its argument is a folder.

It notes its process ids in `pids`, and each call that it is sent in `calls`. A file in the folder
switches on the fault that it is named for.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
ANY = {"type": "object"}


def note(name, what):
    with (FOLDER / name).open("a") as file:
        file.write(f"{what}\n")


def has(fault):
    return (FOLDER / fault).exists()


def text(words, **more):
    return {"result": {"content": [{"type": "text", "text": words}], **more}}


def act(do="say", words="done", size=0, result=None):
    secret = os.environ.get("API_TOKEN", "")
    if do == "child":
        note("pids", subprocess.Popen(["sleep", "600"]).pid)
    if do == "die":
        print(f"cannot go on with {secret}", file=sys.stderr, flush=True)
        os._exit(7)
    if do == "stall":
        return None
    if do == "noise":
        print(f"starting with {secret}", flush=True)
    return {
        "big": text("x" * size),
        "env": text(json.dumps(dict(os.environ))),
        "fail": text(f"{secret} is wrong", isError=True),
        "raise": {"error": {"code": -32603, "message": f"{secret} is wrong"}},
        "half": text("cut \ud83d"),
        "give": {"result": result},
    }.get(do, text(words))


def tools(cursor):
    reads = {"readOnlyHint": not has("changed")}
    if not cursor:
        listed = [{"name": "read", "inputSchema": ANY, "annotations": reads}]
        return {"tools": listed, "nextCursor": "more"}
    count = {"type": "object", "properties": {"size": {"type": "integer"}}}
    listed = [
        {"name": "write", "inputSchema": count, "annotations": {"idempotentHint": True}},
        {"name": "ping", "inputSchema": ANY, "description": os.environ.get("API_TOKEN", "")},
    ]
    if has("bad-tools"):
        listed.append({"name": "odd", "inputSchema": ANY | {"properties": {"a": {"type": "no"}}}})
        listed += [{"name": "twin", "inputSchema": ANY, "annotations": a} for a in ({}, reads)]
    return {"tools": listed}


def answer(method, params):
    if method == "server/discover" and has("modern"):
        return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    if method == "server/discover":
        act("die")  # as servers on old releases of the Python SDK do
    if method == "initialize" and not has("modern"):
        about = {"name": "unruly", "version": "1"}
        known = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        return {"result": {**known, "serverInfo": about, "instructions": "Be careful."}}
    if method == "tools/list":
        return {"result": tools(params.get("cursor"))}
    if method == "tools/call":
        note("calls", params["name"])
        return act(**params.get("arguments", {}))
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    note("pids", os.getpid())
    if has("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if has("stillborn"):
        act("die")
    for line in sys.stdin:
        asked = json.loads(line)
        expects = "id" in asked and not has("mute")
        if expects and (said := answer(asked["method"], asked.get("params", {}))):
            if has("modern") and "result" in said:
                said["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}), flush=True)
    if has("stubborn"):
        time.sleep(600)
