"""Deleting lanes and whole scopes, without breaking the lanes that stay."""

from olane.plugins.retention._lanes import delete, prune
from olane.plugins.retention._scopes import Erased, erase_scope

__all__ = ["Erased", "delete", "erase_scope", "prune"]
