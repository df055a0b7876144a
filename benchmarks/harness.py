"""Runs contestants, each in its own process and environment, and compares them with targets."""

import json
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path

PEERS = {
    "agno": ["agno==3.1.*", "anthropic==2.25.*"],
    "dbos": ["dbos==3.9.*"],
    "langgraph": ["langgraph==1.3.*", "langchain", "langgraph-checkpoint-sqlite", "aiosqlite"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic]==2.85.*", "anthropic==2.25.*"],
}
_CONTESTANTS = Path(__file__).parent / "contestants"
_QUIET = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def python_of(name):
    """The interpreter for a contestant. A peer's environment is made once, in the user's cache."""
    if name not in PEERS:
        return sys.executable
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    folder = cache / "olane-benchmarks" / f"{name}-{sys.implementation.cache_tag}"
    python, ready = folder / "bin" / "python", folder / "requirements"
    if not ready.exists() or ready.read_text() != str(PEERS[name]):
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True)
        ready.write_text(str(PEERS[name]))
    return python


def run(name, *, prefix="with", **settings):
    """One process of `contestants/PREFIX_NAME.py`. For `with`, `task.Settings` has the settings."""
    private = ("ANTHROPIC_", "OPENAI_", "OLANE_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(private)}
    done = subprocess.run(
        [python_of(name), _CONTESTANTS / f"{prefix}_{name}.py", json.dumps(settings)],
        env=environment | _QUIET,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def compare(entries, turns=5):
    """Each entry's median figures. The entries take turns, so that noise falls on all alike."""
    samples = {label: [] for label in entries}
    for _ in range(turns):
        for label, (name, settings) in entries.items():
            samples[label].append(run(name, **settings))
    return {
        label: {key: statistics.median(each[key] for each in runs) for key in runs[0]}
        for label, runs in samples.items()
    }


class Targets:
    """Prints each ratio beside its target. `finish` exits non-zero if one was missed."""

    def __init__(self):
        self.missed = []

    def at_least(self, what, ratio, target):
        self._report(what, ratio, f"at least {target}", ratio >= target)

    def at_most(self, what, ratio, target):
        self._report(what, ratio, f"at most {target}", ratio <= target)

    def _report(self, what, ratio, target, met):
        print(f"{'ok    ' if met else 'MISSED'} {what}: {ratio:.3f} ({target})", flush=True)
        self.missed += [] if met else [what]

    def finish(self):
        sys.exit(f"Missed: {'; '.join(self.missed)}" if self.missed else 0)
