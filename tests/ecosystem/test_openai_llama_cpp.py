"""`openai:MODEL` against llama.cpp's own HTTP server."""

import subprocess
import sys
from pathlib import Path

import pytest

from olane import Conversation, LaneNode, Model, tool
from olane.plugins.models.openai import OpenAIModel
from olane.records import Notice
from olane.testing import ModelConformance

pytestmark = pytest.mark.local_model


@pytest.fixture(scope="module")
def url():
    pytest.importorskip("openai")
    command, pipe = [sys.executable, Path(__file__).with_name("llama_server.py")], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        yield next(line.strip() for line in server.stdout if line.startswith("http://")) + "/v1"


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


class WithoutVision(OpenAIModel):
    check_file = Model.check_file


class TestLlamaCpp(ModelConformance):
    @pytest.fixture
    def make_model(self, url):
        return lambda _: WithoutVision(f"granite@{url}")
