"""Olane: an intent goes in, tools run, and a verifiable record comes out.

What only the authors of stores and of driving capabilities need is in `olane.kit`.
"""

# The names load on first use, so that `olane-hook` can start without asyncio or typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from olane._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            import olane._api as api

            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'olane' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
