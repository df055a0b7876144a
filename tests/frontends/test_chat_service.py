"""`docs/examples/chat_service.py` under uvicorn, with the real SDK and a strict local API."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from fake_anthropic import text, turn, use
from olane.plugins.viewer.serving import listening

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
BOOKING = {"room": "attic", "hours": 2}


class Server:
    def __init__(self, folder, listener):
        self._folder = folder
        self._listener = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def start(self):
        settings = {
            "CHAT_USERS": json.dumps({"token-1": "user-1", "token-2": "user-2"}),
            "OLANE_STORE": "sqlite:///chat.db",
        }
        descriptor = self._listener.fileno()
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "chat_service:app", "--app-dir", EXAMPLES),
            *("--fd", str(descriptor), "--log-level", "warning"),
            cwd=self._folder,
            env=os.environ | settings,
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
        )
        async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
            assert (await http.get(f"{self.url}/ag-ui/t/messages")).status_code == 401

    async def kill(self):
        self._process.kill()
        await self._process.wait()

    @property
    def bookings(self):
        lines = (self._folder / "bookings.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


@pytest.fixture
async def server(api, tmp_path):
    hung = []

    def respond(request):
        content = request["messages"][-1]["content"]
        last = {"text": content} if isinstance(content, str) else content[-1]
        if last.get("type") == "tool_result":
            return turn(text("It is booked."))
        word = last["text"].split()[-1]
        if word == "book":
            return turn(text("I will book it."), use("book", BOOKING))
        if word == "hang" and not hung:
            hung.append(word)
            return turn(text("This sentence never"), fault="hang")
        return turn(text(f"You said {word}."))

    api.script = respond
    with listening("127.0.0.1", 0) as listener:
        server = Server(tmp_path, listener)
        await server.start()
        yield server
        await server.kill()


@pytest.mark.parametrize("protocol", ["ai-sdk"])
async def test_a_user_approves_a_booking(server, connect, protocol):
    client = await connect(f"{server.url}/{protocol}/", token="token-2")
    await client.send("book")
    assert (await client.decide(approved=True))[-1] == "It is booked."
    assert server.bookings == [{"user": "user-2", "room": "attic", "cents": 3000}]


@pytest.mark.outside
@pytest.mark.parametrize("either_client", ["npm"])
async def test_the_real_clients_go_through_fifty_turns_an_approval_and_two_kills(
    server, api, connect, protocol, either_client
):
    turns = 50
    url = f"{server.url}/{protocol}/"
    client = await connect(url, token="token-1")
    expected = []

    async def chat(numbers):
        for number in numbers:
            expected.extend([f"> n{number}", f"You said n{number}."])
            assert await client.send(f"n{number}") == expected

    await chat(range(turns // 2))

    expected += ["> book", "I will book it."]
    assert await client.send("book") == [*expected, ("book", BOOKING, ...)]
    await server.kill()
    await server.start()
    expected += [("book", BOOKING, "Booked, for 3000 cents."), "It is booked."]
    assert await client.decide(approved=True) == expected

    sending = asyncio.create_task(client.send("hang"))
    assert await asyncio.to_thread(api.hanging.wait, 30)
    await asyncio.sleep(0.5)  # for its words to reach the client
    await server.kill()
    assert await sending == [*expected, "> hang", "This sentence never"]
    assert client.error
    await server.start()
    expected += ["> hang", "You said hang."]
    assert await client.reconnect() == expected

    await chat(range(turns // 2, turns))
    assert client.error is None
    assert server.bookings == [{"user": "user-1", "room": "attic", "cents": 3000}]
    assert len(api.requests) == turns + 4
    assert "You said n0." in json.dumps(api.requests[-1])
    assert await (await connect(url, token="token-1")).load() == expected
    assert await (await connect(url, token="token-2")).load() == []
