"""The list of commands for `olane --help`. Making it imports every plugin, so it is kept."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

Rows = list[tuple[str, str]]


def cached_help(make: Callable[[], tuple[Rows, bool]]) -> Rows:
    """What `make` last gave, unless a package was installed or a module that it loaded changed.

    `make` also says whether every plugin loaded. One that did not has left no module to watch.
    """
    # Not `olane.kit.home`, whose import is the wait that this avoids.
    home = Path(os.environ.get("OLANE_HOME") or "~/.olane").expanduser()
    path = home / "commands.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(path.read_bytes())
        if kept["path"] == sys.path and kept["times"] == _times(list(kept["times"])):
            return [(name, summary) for name, summary in kept["rows"]]
    rows, whole = make()
    if not whole:
        return rows
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
    times = _times([*sys.path, *filter(None, modules)])
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"path": sys.path, "times": times, "rows": rows}))
    return rows


def _times(paths: list[str]) -> dict[str, int]:
    times = dict.fromkeys(paths, 0)
    for path in paths:
        with suppress(OSError):
            times[path] = os.stat(path or ".").st_mtime_ns  # noqa: PTH116  (a Path takes longer)
    return times
