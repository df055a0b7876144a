"""Deleting lanes, threads and whole scopes, without breaking the lanes that stay."""

from olane.plugins.retention._lanes import delete, delete_thread, prune
from olane.plugins.retention._scopes import Erased, erase_scope

__all__ = ["Erased", "delete", "delete_thread", "erase_scope", "prune"]
