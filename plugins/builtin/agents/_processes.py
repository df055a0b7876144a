"""Other processes. On Linux /proc is read directly, as importing psutil would double a hook."""

# The hook imports this, and pathlib is slow to import.
# ruff: noqa: PTH115, PTH123

import os
from collections import namedtuple
from collections.abc import Iterator

# `started` tells a process from a later one with its PID.
Process = namedtuple("Process", "pid name parent started")
_HAS_PROC = os.access("/proc/self/stat", os.R_OK)


def find(pid: int | None) -> Process | None:
    """None if it does not run."""
    if not pid:
        return None
    return _from_proc(pid) if _HAS_PROC else _from_psutil(pid)


def _from_proc(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
    except OSError:
        return None
    if len(fields := rest.split()) < 20 or fields[0] == b"Z":
        return None
    # From the boot and not as a date, which moves whenever the clock is set, as after sleep.
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return Process(pid, os.fsdecode(name), int(fields[1]), started)


def _from_psutil(pid: int) -> Process | None:
    import psutil

    try:
        if (process := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
            return None
        return Process(pid, process.name(), process.ppid(), process.create_time())
    except psutil.Error:
        return None


def start_time(pid: int | None) -> float | None:
    return process.started if (process := find(pid)) else None


def runs(pid: int | None, started: float | None) -> bool:
    now = start_time(pid)
    return now is not None and started is not None and abs(now - started) < 0.005


def ancestors() -> Iterator[Process]:
    """Of this process, the nearest first."""
    pid = os.getppid()
    while process := find(pid):
        yield process
        pid = process.parent


def program(pid: int) -> str | None:
    if _HAS_PROC:
        try:
            return os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
        except OSError:
            return None
    import psutil

    try:
        return psutil.Process(pid).exe()
    except psutil.Error:
        return None


def claude_pid() -> int | None:
    told = os.environ.get("CLAUDE_PID", "")
    return int(told) if told.isdecimal() else None
