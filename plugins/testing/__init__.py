"""Helpers for testing applications and plugins."""

from importlib import import_module
from typing import TYPE_CHECKING

from olane.testing._crash_test import CrashReport, CrashTestError, crash_test
from olane.testing._models import FunctionModel, ScriptedModel
from olane.testing._recordings import check_recording

if TYPE_CHECKING:
    from olane.testing._models_suite import ModelConformance as ModelConformance
    from olane.testing._stores import StoreConformance as StoreConformance
    from olane.testing._transports import TransportConformance as TransportConformance

__all__ = [
    "CrashReport",
    "CrashTestError",
    "FunctionModel",
    "ScriptedModel",
    "check_recording",
    "crash_test",
]

# These need pytest, so they load on first use.
_SUITES = {
    "ModelConformance": "olane.testing._models_suite",
    "StoreConformance": "olane.testing._stores",
    "TransportConformance": "olane.testing._transports",
}


def __getattr__(name: str) -> object:
    if name not in _SUITES:
        raise AttributeError(f"module 'olane.testing' has no attribute {name!r}")
    import pytest

    pytest.register_assert_rewrite(_SUITES[name])
    return getattr(import_module(_SUITES[name]), name)
