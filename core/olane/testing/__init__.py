"""Helpers for testing applications and plugins."""

from olane.testing._models import FunctionModel, ScriptedModel

__all__ = ["FunctionModel", "ScriptedModel"]
