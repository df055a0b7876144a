"""How long `olane-hook` takes with no mail, against a bare `python -c pass`."""

import json
import os
import platform
import sqlite3
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

from olane.plugins.agents import AgentCard, Broker

TARGET, ROUNDS = 3.0, 40
SESSIONS, MESSAGES = 200, 100_000
HOOK = str(Path(sysconfig.get_path("scripts"), "olane-hook"))
# In the order of a real turn, so that each changes the session's state as it would there.
EVENTS = {
    "UserPromptSubmit": {"prompt": "Fix the login"},
    "PostToolUse": {"tool_name": "Read", "tool_response": {"content": "A line of code.\n" * 1250}},
    "Stop": {},
}


def seconds(command: list[str], event: bytes = b"") -> float:
    start = time.perf_counter()
    done = subprocess.run(command, input=event, capture_output=True, check=True)
    elapsed = time.perf_counter() - start
    if done.stdout or done.stderr:
        sys.exit(f"{command} was not silent: {done.stdout + done.stderr!r}")
    return elapsed


def event(name: str, **fields: object) -> bytes:
    usual = {"session_id": "me", "cwd": str(Path(__file__).parent), "hook_event_name": name}
    return json.dumps(usual | fields).encode()


def measure(title: str, home: str) -> bool:
    hook = [HOOK, "claude-code", "--home", home]
    seconds(hook, event("SessionStart"))
    runs = {"python -c pass": ([sys.executable, "-c", "pass"], b"")}
    runs |= {name: (hook, event(name, **fields)) for name, fields in EVENTS.items()}
    runs["SessionStart, known"] = hook, event("SessionStart")
    rounds = []
    for _ in range(ROUNDS):
        runs["SessionStart, new"] = hook, event("SessionStart", session_id=str(uuid.uuid4()))
        rounds.append({name: seconds(*run) for name, run in runs.items()})
    medians = {name: statistics.median(each[name] for each in rounds) for name in runs}
    ratios = {name: median / medians["python -c pass"] for name, median in medians.items()}
    print(title)
    for name, ratio in ratios.items():
        verdict = "ok" if ratio <= TARGET else "MISSED"
        print(f"  {name:<21}{medians[name] * 1000:6.1f} ms  {ratio:5.2f}x  {verdict}")
    return max(ratios.values()) <= TARGET


def fill(home: str) -> None:
    """Half of the old mail is to the measured session. Most is copied, to spare 200,000 syncs."""
    with Broker(home) as broker:
        me = broker.session("me").address
        cards = (AgentCard.for_session("codex", str(number)) for number in range(SESSIONS - 1))
        peers = [broker.register(card).address for card in cards]
        for number, peer in enumerate([me, *peers]):
            sender, to = (peer, me) if number % 2 else (me, peer)
            broker.acknowledge(to, [broker.send(sender, to, "An old message. " * 12).mail.id])
    same = "sender, recipient, hops, sent_at, shown, acknowledged, body"
    copy = (
        f"INSERT INTO messages (id, thread, {same}) SELECT id || ?1, id || ?1, {same}"
        f" FROM messages WHERE position <= {SESSIONS}"
    )
    with closing(sqlite3.connect(Path(home, "agents.db"))) as db, db:
        db.executemany(copy, [(f".{number}",) for number in range(1, MESSAGES // SESSIONS)])
        assert db.execute("SELECT count(*) FROM messages").fetchone() == (MESSAGES,)


def main() -> int:
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(f"Medians of {ROUNDS} interleaved runs. The target is at most {TARGET:g}x.")
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as bytecode:
        # As in an installed package, the hook's modules are compiled once and not on every run.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": bytecode, "OLANE_HOOK_DEBUG": "1"}
        os.environ["CLAUDE_PID"] = str(os.getpid())
        met = measure("An empty file", home)
        fill(home)
        met &= measure(f"{SESSIONS} sessions, {MESSAGES:,} old messages", home)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
