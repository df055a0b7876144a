"""The tests of workflows, threads, handoffs, files and forks, on PostgreSQL."""

import importlib
import inspect

import pytest
from test_across_processes import shop  # noqa: F401
from test_exports import export  # noqa: F401

SUBJECTS = [
    "across_processes",
    "deleting",
    "exports",
    "files",
    "handoff",
    "lane_forks",
    "restoring",
    "threads",
    "workflows",
]

for subject in SUBJECTS:
    for name, test in vars(importlib.import_module(f"test_{subject}")).items():
        if name.startswith("test_") and "store_url" in inspect.signature(test).parameters:
            globals()[name.replace("test_", f"test_{subject}_", 1)] = test
del test


@pytest.fixture
def store_url(url):
    return url
