"""Telling programs apart. All of one user's share the default store, and often `o://agent` too."""

import inspect
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any


def program_that_makes(node: object) -> str:
    """The script that Python runs. Under a server or a test runner, the file that makes the node.

    It is empty if neither is a file, as in a notebook.
    """
    main = sys.modules.get("__main__")
    if main and main.__dict__.get("__file__") and _is_own_script(main):
        return _real_path(main.__file__)
    frame = inspect.currentframe()
    while frame and _is_passed_over(frame, node):
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return _real_path(file) if file else ""


def file_of(function: Any) -> str:
    """Where a tool was written. It is empty for Olane's own."""
    source = inspect.unwrap(getattr(function, "func", function))
    names = getattr(source, "__globals__", {})
    file = names.get("__file__")
    is_ours = str(names.get("__name__")).startswith("olane.")
    return _real_path(file) if file and not is_ours else ""


def _is_passed_over(frame: FrameType, node: object) -> bool:
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("olane._"):
        return True
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is node


def _is_own_script(main: Any) -> bool:
    """Not an installed command, such as uvicorn or olane, which runs many programs."""
    path = Path(getattr(main, "__file__", None) or "")
    package = str(getattr(main, "__package__", "")).partition(".")[0]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_a_runner = package == "olane" or package in sys.stdlib_module_names
    return path.suffix == ".py" and not (is_installed or is_a_runner)


@lru_cache(maxsize=256)
def _real_path(file: str) -> str:
    return str(Path(file).resolve())
