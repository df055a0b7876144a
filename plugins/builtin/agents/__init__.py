"""The agent broker: an address and an inbox for each coding-agent session."""

# The names load on first use, because `olane-hook` passes through here after every tool call.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from olane.plugins.agents._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[:1].isupper():
            import olane.plugins.agents._api as api

            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
