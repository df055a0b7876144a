"""Conversations for browsers: AG-UI and Vercel AI SDK streams, as ASGI applications."""

from importlib.util import find_spec

from olane import ErrorCode, OlaneError

if not find_spec("starlette"):
    raise OlaneError(
        """This needs the extra 'frontends': pip install ".[frontends]\"""",
        ErrorCode.NOT_CONFIGURED,
    )

from olane.plugins.frontends._access import Access
from olane.plugins.frontends._app import FrontEnd

__all__ = ["Access", "FrontEnd"]
