"""`olane view`: lanes as pages, saved or served live, and in a notebook."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from olane import Host, Lane, Observer, hookimpl

__all__ = ["notebook_html", "page_html", "serve"]


def notebook_html(lane: Lane) -> str:
    """A summary that takes the fonts and colours of the page around it."""
    from olane.plugins.viewer._pages import render

    return render("notebook", lane=lane)


async def page_html(host: Host, ref: str) -> str:
    """One self-contained page of a lane and its sub-lanes, with nothing shortened."""
    from olane.plugins.viewer._pages import lane_page
    from olane.plugins.viewer._timeline import Family

    family = Family(host.store, await host.lanes.info(ref))
    await family.refresh()
    return await lane_page(family)


@asynccontextmanager
async def serve(host: Host, port: int = 0) -> AsyncIterator[str]:
    """Serve the host's store on loopback. Gives the URL, which holds the token."""
    from olane.plugins.viewer.serving import listening, require, running

    require("view", "starlette", "uvicorn")
    from olane.plugins.viewer._site import Site

    with Site(host) as site, listening("127.0.0.1", port) as listener:
        async with running(site, listener):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{site.root}"


class _Notebook(Observer):
    def as_html(self, lane: Lane) -> str:
        return notebook_html(lane)


@hookimpl
def olane_observer() -> Observer:
    return _Notebook()


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {"view": f"{__name__}._command:view_command"}
