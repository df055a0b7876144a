import shutil
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

pytest.importorskip("starlette")
pytest.importorskip("uvicorn")

import httpx2
from frontends_clients import SMALL_CLIENTS, RealClient
from frontends_support import Shop
from starlette.applications import Starlette
from starlette.routing import Mount

from olane import Host, LaneNode
from olane.plugins.frontends import Access, FrontEnd
from olane.plugins.viewer.serving import listening, running

PACKAGES = ["ai@7.1.24", "@ag-ui/client@1.0.5"]
PROTOCOLS = ["ai-sdk", "ag-ui"]


@pytest.fixture(scope="session")
def npm_folder(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("needs Node.js")
    folder = tmp_path_factory.mktemp("npm")
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *PACKAGES]
    subprocess.run(install, check=True, timeout=300)
    shutil.copy(Path(__file__).with_name("real_clients.mjs"), folder)
    return folder


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(params=["python", pytest.param("npm", marks=pytest.mark.outside)])
def either_client(request):
    """A test that uses this also runs with the real client."""
    return request.param


@pytest.fixture
async def connect(request, protocol):
    uses_either = "either_client" in request.fixturenames
    is_real = uses_either and request.node.callspec.params["either_client"] == "npm"
    async with AsyncExitStack() as stack:

        async def connect(url, thread="t", token="user-1"):
            kind = RealClient if is_real else SMALL_CLIENTS[protocol]
            client = kind(protocol, url, thread, token)
            if is_real:
                await client.start(request.getfixturevalue("npm_folder"))
            stack.push_async_callback(client.close)
            return client

        yield connect


def by_token(request):
    user = request.headers.get("authorization", "").removeprefix("Bearer ")
    if user.startswith(("user-", "guest-")):
        return Access(scope=user, by=f"{user}'s name", may_approve=user.startswith("user-"))
    return None


class Service:
    """A host behind a real server. It can be restarted on the same store and port."""

    def __init__(self, protocol, connect, store):
        self.shop = Shop()
        self._protocol = protocol
        self._connect = connect
        self._store = store
        self._port = 0
        self._stack = AsyncExitStack()

    async def start(self, model, *others, front=None, **defaults):
        """Returns a client."""
        await self._open(model, others, front or {}, defaults)
        return await self.client()

    async def _open(self, model, others, front, defaults):
        self._given = model, others, front, defaults
        self.host = await self._stack.enter_async_context(Host(store=self._store))
        node = LaneNode("o://shop", tools=self.shop.tools, model=model, **defaults)
        for each in (node, *others):
            await self.host.start(each)
        front = {"authenticate": by_token, **front}
        app = FrontEnd(self.host, node, protocol=self._protocol, **front)
        listener = self._stack.enter_context(listening("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        site = Starlette(routes=[Mount("/chat", app)])
        site.state.name = "the site"
        await self._stack.enter_async_context(running(site, listener))

    def client(self, thread="t", token="user-1"):
        return self._connect(f"http://127.0.0.1:{self._port}/chat/", thread, token)

    def http(self, token="user-1"):
        url = f"http://127.0.0.1:{self._port}/chat/"
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False)

    async def history(self):
        """What a page that has just been opened shows."""
        return await (await self.client()).load()

    async def latest(self, scope="user-1"):
        return await self.host.lanes.latest("t", scope=scope)

    async def restart(self):
        await self.close()
        await self._open(*self._given)

    async def close(self):
        await self._stack.aclose()


@pytest.fixture
async def service(protocol, connect, tmp_path):
    service = Service(protocol, connect, f"sqlite:///{tmp_path}/lanes.db")
    yield service
    await service.close()
