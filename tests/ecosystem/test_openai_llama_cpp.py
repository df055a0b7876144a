"""`openai:MODEL` against llama.cpp's own server, which must be on PATH as `llama-server`."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

from olane import Conversation, LaneNode, tool
from olane.plugins.models.openai import OpenAIModel
from olane.records import Notice
from olane.testing._models_suite import ModelConformance

pytestmark = pytest.mark.local_model


@pytest.fixture(scope="module")
def url():
    pytest.importorskip("openai")
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama-server is not on PATH")
    from olane.plugins.models.local._fetch import fetch
    from olane.plugins.models.local._model import DEFAULT

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--model", fetch(DEFAULT), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--ctx-size", "2048", "--temp", "0", "--no-webui", "--parallel", "1"]
    with subprocess.Popen(command, preexec_fn=lambda: os.nice(19)) as server:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while True:
                assert server.poll() is None
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


async def test_a_lane_runs_a_tool_call(url, host):
    asked = []

    @tool(read_only=True)
    def get_stock(item: str) -> int:
        """Say how many of an item are in stock."""
        asked.append(item)
        return 4081

    shop = await host.start(LaneNode("o://shop", tools=[get_stock]))
    lane = await shop.run("How many teapots are in stock?", model=f"openai:granite@{url}")
    assert "teapot" in asked[0]
    assert "4081" in lane.result.replace(",", "")
    assert 0 < lane.usage.cache_read_tokens < lane.usage.input_tokens


async def test_a_prompt_that_does_not_fit_is_an_overflow(url):
    model = OpenAIModel(f"granite@{url}")
    reply = await model.reply(Conversation("", (), [Notice("one two " * 3000)]), print)
    await model.close()
    assert reply.stop == "overflow"


class TestLlamaCpp(ModelConformance):
    @pytest.fixture
    def make_model(self, url):
        return lambda _: OpenAIModel(f"granite@{url}")
