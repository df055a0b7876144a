"""Workflows, threads, handoffs, files and forks: all of `tests/applications`, on PostgreSQL."""

import importlib
from pathlib import Path

import pytest

APPLICATIONS = Path(__file__).parents[3] / "tests" / "applications"


def adopt(module):
    """Its fixtures, and its tests under names that say where each is from."""
    for name, value in vars(module).items():
        if name.startswith("test_"):
            globals()[f"{module.__name__}_{name.removeprefix('test_')}"] = value
        elif type(value) is type(store_url):
            assert globals().setdefault(name, value) is value, f"Two fixtures are named {name}."


@pytest.fixture
def store_url(url):
    return url


for path in sorted(APPLICATIONS.glob("test_*.py")):
    adopt(importlib.import_module(path.stem))
