"""`olane view`, as a process of its own, in Chromium."""

import asyncio
import json
import sys

import pytest
from viewer_support import MARKUP, Shop, chromium

from helpers import Gate
from olane import Host, tool
from olane.plugins.agents import Broker
from olane.plugins.viewer import page_html
from olane.records import Reply, ToolCall
from olane.testing import ScriptedModel

pytestmark = pytest.mark.outside


@pytest.fixture
def gate():
    return Gate(read_only=True)


@pytest.fixture
async def host():
    async with Host(model=ScriptedModel(["Done."])) as host:
        yield host


@pytest.fixture
async def shop(host, gate):
    named = tool(lambda: None, name=MARKUP, description=MARKUP)
    return await host.start(Shop(tools=[gate.tool, named], description=MARKUP))


@pytest.fixture
async def url(host, page):
    """It is stopped while the page is still open, and must go quietly."""
    command = sys.executable, "-m", "olane.plugins.cli", "view", "--json"
    viewer = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1)
    try:
        yield json.loads(await viewer.stdout.readline())["url"]
        assert not page.problems
    finally:
        viewer.terminate()
        _, said = await viewer.communicate()
    assert (viewer.returncode, len(said.splitlines())) == (0, 1), said.decode()


@pytest.fixture
async def page():
    async with chromium() as browser:
        page = await browser.new_page()
        page.set_default_timeout(60_000)
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda said: said.type == "error" and page.problems.append(said.text))
        yield page


async def test_a_live_lane_is_watched_and_its_call_approved(page, url, shop, gate):
    below = {"intent": "Check the stock.", "turns": [[["block", {}]], "In stock."]}
    turns = [[("delegate", below)], [("refund", {"order": "A17"})], "It is refunded."]
    await page.goto(url)
    lane = await shop.submit("Refund A17.", model=ScriptedModel(turns))
    await page.get_by_role("link", name="Refund A17.").click()
    await page.locator(".sub .row", has_text="block").locator("i.running").wait_for()
    await page.locator(".row > summary").first.click()
    await page.evaluate("window.same = true")
    gate.opened.set()
    await page.get_by_role("heading", name="refund needs approval").wait_for()
    assert await page.evaluate("window.same")
    assert await page.get_by_text("What the model was shown").first.is_visible()
    assert await page.locator("#cycles > .cycle").count() == 4
    assert "In stock." in await page.locator(".sub").inner_text()
    assert shop.refunded == []
    await page.get_by_role("button", name="Approve").click()
    await page.locator("#outcome", has_text="It is refunded.").wait_for()
    assert shop.refunded == ["A17"]
    assert await page.locator("#cycles > .cycle").count() == lane.cycles == 5


async def test_the_keyboard_is_enough_and_enter_in_the_reason_denies(page, url, shop):
    turns = [[("refund", {"order": "A"}), ("refund", {"order": "B"})], "Done."]
    lane = await shop.run("Two refunds.", model=ScriptedModel(turns))
    await shop.run("Something else.")
    await page.goto(url)
    await page.keyboard.type("/two\n")
    await page.wait_for_url("**/?q=two*")
    await page.keyboard.type("j\n")
    await page.get_by_role("status").get_by_text("Live").wait_for()
    await page.keyboard.type("j\n")
    assert await page.get_by_text("What the model was shown").is_visible()
    await page.get_by_role("button", name="Approve").first.focus()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Tab")
    await page.keyboard.type("Not th")
    await lane.approve("1.2")  # the page changes under the typing
    await page.locator(".event", has_text="was approved").wait_for()
    await page.keyboard.type("at one.\n")
    await page.locator("#outcome", has_text="Done.").wait_for()
    assert shop.refunded == ["B"]
    assert "Not that one." in lane.state.calls["1.1"].result.error


async def test_markup_in_any_field_stays_text(page, url, host, shop, tmp_path):
    given = dict.fromkeys(("context", "chat_history", "extra_instructions", "scope"), MARKUP)
    calls = [("echo", {"text": MARKUP}), ("fail", {"text": MARKUP}), (MARKUP, {MARKUP: 1})]
    calls += [("delegate", {"intent": MARKUP, "turns": [MARKUP]})]
    first = [ToolCall(MARKUP, name, json.dumps(arguments)) for name, arguments in calls]
    turns = [Reply(MARKUP, (*first, ToolCall("x", "echo", MARKUP)), native=json.dumps(MARKUP))]
    turns += [[("confirm", {"question": MARKUP})], [("refund", {"order": MARKUP})], MARKUP]
    model = ScriptedModel(turns)
    model.name = MARKUP
    with Broker() as broker:
        broker.mailbox("api")
        broker.mailbox("web")
        mail = broker.send("api", "web", MARKUP).mail

    async def check(*paths):
        for path in paths:
            if path:
                await page.goto(path)
            assert MARKUP in await page.locator("main").text_content(), path
            assert await page.locator("img").count() == 0
            assert await page.locator("script").count() == 1
            assert await page.evaluate("window.ran") is None

    lane = await shop.run(MARKUP, model=model, **given)
    await check(url, f"{url}?q={MARKUP}", f"{url}sessions", f"{url}threads/{mail.id}")
    await check(f"{url}waiting", f"{url}lanes/{lane.id}")
    await lane.answer(MARKUP)
    await page.get_by_role("button", name="Approve").wait_for()
    await check(None)
    await lane.deny("3.1", reason=MARKUP)
    await page.locator("#outcome .card").wait_for()
    (saved := tmp_path / "lane.html").write_text(await page_html(host, lane.id), "utf-8")
    await check(None, saved.as_uri())


async def test_a_saved_page_works_offline_in_light_and_dark(page, host, shop, tmp_path):
    lane = await shop.run("Go.", model=ScriptedModel([[("echo", {"text": "hello"})], "Done."]))
    (saved := tmp_path / "lane.html").write_text(await page_html(host, lane.id), "utf-8")
    fetched, colours = [], []
    page.on("request", lambda request: fetched.append(request.url))
    await page.goto(saved.as_uri())
    await page.get_by_role("button", name="Expand all").click()
    assert await page.get_by_role("heading", name="Arguments").is_visible()
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colours.append(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours[0] != colours[1]
    await page.set_viewport_size({"width": 380, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380
    assert (fetched, page.problems) == ([saved.as_uri()], [])
