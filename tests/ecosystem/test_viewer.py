"""The viewer's pages and its guard, without a browser."""

import asyncio
import html
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from viewer_support import MARKUP, Shop

from helpers import Gate, until
from olane import Answer, Host, LaneFailedError, LaneStatus, OlaneError, UnknownOutcomeError, tool
from olane.plugins.viewer import page_html, serve
from olane.plugins.viewer._timeline import Family
from olane.records import Notice, Prompt, Reply
from olane.testing import FunctionModel, ScriptedModel


@tool
async def wire() -> None:
    raise UnknownOutcomeError("The bank hung up.")


@pytest.fixture
async def host():
    async with Host(model=ScriptedModel(["Done."])) as host:
        yield host


@pytest.fixture
async def shop(host):
    return await host.start(Shop(tools=[wire]))


@pytest.fixture
async def web(host):
    httpx = pytest.importorskip("httpx2")
    pytest.importorskip("starlette")
    pytest.importorskip("uvicorn")
    async with serve(host) as url, httpx.AsyncClient(base_url=url, timeout=60) as web:
        web.origin = {"origin": url.rsplit("/", 2)[0]}
        yield web


def words(page):
    body = re.sub(r"<(script|style)>.*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


async def family_of(host, lane):
    family = Family(host.store, await host.lanes.info(lane.id))
    await family.refresh()
    return family


async def test_a_saved_page_holds_the_whole_lane_and_needs_nothing_else(host, shop):
    inner = {"intent": "Look deeper.", "turns": [[["echo", {"text": "from below"}]], "Found."]}
    turns = [[("echo", {"text": "ab", "times": 200_000}), ("delegate", inner)]]
    turns += [[("refund", {"order": "A17"})], "All done."]
    lane = await shop.run("Sort it out.", context="A good customer.", model=ScriptedModel(turns))
    await lane.deny(reason="Too late.")
    await lane.wait()
    page = await page_html(host, lane.id)
    for part in ("Sort it out.", "A good customer.", "Look deeper.", "from below", "All done."):
        assert part in words(page)
    assert "refund was denied: Too late." in words(page)
    assert "ab" * 200_000 in page
    assert lane.cid in page
    assert "Hashes verify" in page
    assert not re.search(r"""(src|href|action)="(?!#|data:)|url\(|@import""", page)


async def test_each_turn_shows_exactly_what_the_model_was_given(host, shop):
    """Through an excerpt, an error, a notice, a summary and a follow-up."""
    given = []

    def think(conversation):
        given.append(list(conversation.messages))
        calls = [("echo", {"text": "x", "times": 50_000}), ("fail", {"text": str(len(given))})]
        script = [calls, "", calls, Reply(stop="overflow"), "A summary.", calls, "Done.", calls]
        return script[len(given) - 1] if len(given) <= len(script) else "Again."

    first = await shop.run("Go.", model=FunctionModel(think))
    lanes = first, await first.follow_up("More.")
    del given[4]  # the request for the summary is not a turn
    turns = [
        turn
        for lane in lanes
        for cycle in (await family_of(host, lane)).root.cycles
        for turn in cycle.turns
    ]
    assert [turn.afresh for turn in turns].count(True) == 1
    assert {type(each) for turn in turns for each in turn.shown} == {Prompt, Notice, Answer}
    for turn, messages in zip(turns, given, strict=True):
        last = max((at for at, each in enumerate(messages) if type(each) is Reply), default=-1)
        new = [part for m in messages[last + 1 :] for part in (m if type(m) is tuple else [m])]
        assert [each.text for each in turn.shown] == [each.text for each in new]
    assert "starting afresh from a summary" in await page_html(host, first.id)


async def test_sub_lanes_stand_under_their_calls_and_waits_are_off_the_clock(host, shop):
    def delegating(name):
        return "delegate", {"intent": name, "turns": ["Yes."]}

    turns = [[delegating("a"), delegating("b")], [("refund", {"order": "A"})], "Done."]
    lane = await shop.run("Go.", model=ScriptedModel(turns))
    root = (await family_of(host, lane)).root
    parts = [(depth, type(part).__name__) for depth, part in root.cycles[1].parts()]
    assert parts == [(0, "Run"), (1, "Timeline")] * 2
    assert root.clock(root.end + 10**9) == root.clock(root.end)


@pytest.mark.parametrize("what", ["a block", "the first block", "a sub-lane"])
async def test_damage_is_named_and_what_came_before_is_shown(host, shop, what):
    turns = [[("delegate", {"intent": "Below.", "turns": ["Yes."]})], "The end."]
    lane = await shop.run("Above.", model=ScriptedModel(turns))
    if what == "a sub-lane":
        with closing(sqlite3.connect(host.store.path)) as db, db:
            db.execute("DELETE FROM lanes WHERE parent = ?", [lane.id])
        host.lanes.clean_lanes()
    else:
        text = b"The end." if what == "a block" else b"Above."
        with closing(sqlite3.connect(host.store.path)) as db, db:
            for key, data in db.execute("SELECT rowid, blocks FROM batches").fetchall():
                forged = data.replace(text, text.upper())
                db.execute("UPDATE batches SET blocks = ? WHERE rowid = ?", (forged, key))
    page = words(await page_html(host, lane.id))
    assert "Hashes do not verify" in page
    assert "THE END" not in page
    assert ("is missing" if what == "a sub-lane" else "is damaged") in page
    assert ("→ delegate" in page) == (what != "the first block")


async def test_odd_values_are_shown_as_they_are(host, shop):
    deep = [[[]]]
    for _ in range(150):
        deep = [deep]
    calls = [("echo", {"text": "\ud83d\u202e\x1b"}), ("nope", {"n": 2**70, "deep": deep})]
    with pytest.raises(LaneFailedError) as caught:
        await shop.run("Go.", model=ScriptedModel([calls]))
    page = await page_html(host, caught.value.lane.id)
    page.encode()
    assert "\\ud83d\\u202e\\x1b" in page
    assert "\u202e" not in page
    assert str(2**70) in page
    assert "The script has 1 turns" in page


async def test_a_notebook_shows_a_lane_as_text(shop):
    turns = [[("echo", {"text": MARKUP, "times": times})] for times in range(1, 31)]
    lane = await shop.run(MARKUP, model=ScriptedModel([*turns, MARKUP]), max_cycles=100)
    shown = lane._repr_html_()
    assert "<img" not in shown
    assert MARKUP in words(shown)
    assert "21 more cycles" in shown


async def test_the_command_saves_a_page_without_any_extra(shop, tmp_path):
    lane, out = await shop.run("Go."), tmp_path / "lane.html"
    code = "import sys; sys.modules.update(starlette=None, uvicorn=None); "
    code += "from olane.plugins.cli.main import main; main()"

    def view(*arguments):
        command = [sys.executable, "-c", code, "view", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert view(lane.id[:8], "--out", out).returncode == 0
    assert lane.cid in out.read_text()
    assert out.stat().st_mode & 0o077 == 0
    assert 'pip install ".[view]"' in view().stderr


async def test_only_the_token_on_loopback_from_its_own_pages_gets_in(web, host, shop):
    lane = await shop.run("Secret.", model=ScriptedModel([[("refund", {"order": "A"})], "Done."]))
    form, path = {"wait": lane.waiting_on[0].id, "action": "approve"}, f"lanes/{lane.id}"
    bare = web.origin["origin"]
    refused = [
        await web.get(f"{bare}/"),
        await web.get(f"{bare}/{'x' * 32}/{path}"),
        await web.post(f"{bare}/{path}", data=form, headers=web.origin),
        await web.get(path, headers={"host": "example.test"}),
        await web.get(path, headers={"host": "localhost.example.test"}),
        await web.get(path, headers={"origin": "http://127.0.0.1:1"}),
        await web.post(path, data=form, headers={"origin": "null"}),
        await web.post(path, data=form),
    ]
    assert [each.status_code for each in refused] == [403] * 8
    assert not any("Secret" in each.text or web.base_url.path in each.text for each in refused)
    assert not (await host.lanes.info(lane.id)).signalled
    assert (await web.post(path, data=form, headers=web.origin)).status_code == 303
    assert (await lane.wait()).result == "Done."


@pytest.mark.parametrize(
    ("call", "form", "told"),
    [
        (("refund", {"order": "A"}), {"action": "deny", "text": "No é."}, "No é."),
        (("confirm", {"question": "Sure?"}), {"action": "answer", "text": "Quite."}, "Quite."),
        (("wire", {}), {"action": "result", "text": '{"sent": 1}'}, '{"sent":1}'),
        (("wire", {}), {"action": "failed"}, "did not take effect"),
    ],
)
async def test_every_kind_of_wait_can_be_answered_once(web, shop, call, form, told):
    lane = await shop.run("Go.", model=ScriptedModel([[call], "Done."]))
    form = form | {"wait": lane.waiting_on[0].id}
    assert html.escape(form["wait"]) in (await web.get("waiting")).text
    await web.post(f"lanes/{lane.id}", data=form, headers=web.origin)
    await lane.wait()
    assert told in lane.state.conversation.messages[-2][0].text
    assert (await web.get(f"lanes/{lane.id}")).status_code == 200
    assert (
        "no longer waits"
        in (await web.post(f"lanes/{lane.id}", data=form, headers=web.origin)).text
    )


async def test_a_call_can_be_approved_while_the_one_before_it_runs(web, host):
    gate = Gate(requires_approval=True)
    shop = await host.start(Shop(tools=[gate.tool]))
    turns = [[("block", {}), ("refund", {"order": "A"})], "Done."]
    lane = await shop.run("Go.", model=ScriptedModel(turns))
    first, second = lane.waiting_on
    await lane.approve(first.id)
    await gate.entered.wait()
    page = (await web.get(f"lanes/{lane.id}")).text
    assert (first.id in page, second.id in page) == (False, True)
    form = {"wait": second.id, "action": "approve"}
    await web.post(f"lanes/{lane.id}", data=form, headers=web.origin)
    gate.opened.set()
    assert (await lane.wait()).result == "Done."
    assert shop.refunded == ["A"]


async def test_an_answer_shows_though_no_host_runs_the_lane_and_cancel_works(web, host, shop):
    lane = await shop.run("Go.", model=ScriptedModel([[("refund", {"order": "A"})]]))
    await host.stop(shop)
    path, form = f"lanes/{lane.id}", {"wait": lane.waiting_on[0].id, "action": "approve"}
    page = await web.post(path, data=form, headers=web.origin, follow_redirects=True)
    assert "Approved. The lane goes on in a running host" in words(page.text)
    await web.post(path, data={"action": "cancel"}, headers=web.origin)
    await until(lambda: lane.status is LaneStatus.CANCELLED)


async def test_a_call_that_was_answered_elsewhere_offers_no_buttons(web, host, shop):
    model = ScriptedModel([[("refund", {"order": "A"})]])
    lane = await shop.run("Go.", model=model, scope={"tenant": "<acme>"})
    await host.stop(shop)
    before = words((await web.get("waiting")).text)
    assert 'Scope {"tenant": "<acme>"}' in before
    assert "Approve Deny" in before
    await lane.deny()
    for path in ("waiting", f"lanes/{lane.id}"):
        page = words((await web.get(path)).text)
        assert "Denied. The lane goes on" in page
        assert not re.search("Approve|Deny", page)


async def test_an_answer_given_here_leaves_the_other_calls_their_buttons(web, host, shop):
    calls = [("refund", {"order": order}) for order in "AB"]
    lane = await shop.run("Go.", model=ScriptedModel([calls]))
    await host.stop(shop)
    form = {"wait": lane.waiting_on[0].id, "action": "approve"}
    await web.post(f"lanes/{lane.id}", data=form, headers=web.origin)
    page = words((await web.get("waiting")).text)
    assert (page.count("Approved."), page.count("Approve Deny"), "Scope" in page) == (1, 1, False)


async def test_lanes_are_filtered_searched_and_paged(web, shop, monkeypatch):
    monkeypatch.setattr("olane.plugins.viewer._site._PAGE", 2)
    lanes = [await shop.run(f"Task {name}") for name in ("Äpfel 100%", "pears", "plums")]
    await shop.run("Task figs", model=ScriptedModel([[("refund", {"order": "A"})]]))

    async def listed(url="", **query):
        page = (await web.get(url, params=query or None)).text
        older = re.search(r'id="older" href="([^"]*)', page)
        return re.findall(r">Task (\w+)", page), older and html.unescape(older[1])

    names, older = await listed()
    assert (names, await listed(older)) == (["figs", "plums"], (["pears", "Äpfel"], None))
    assert await listed(status="waiting") == (["figs"], None)
    for text in ("100% äPFEL", lanes[0].id[:13], lanes[0].cid):
        assert await listed(q=text) == (["Äpfel"], None)
    assert (await web.get("", params={"status": "odd"})).status_code == 400
    assert (await web.get("lanes/none")).status_code == 404


async def test_a_served_page_shortens_long_values_and_lists_many_sub_lanes(web, shop, monkeypatch):
    monkeypatch.setattr("olane.plugins.viewer._site._SUB_LANES", 2)
    calls = [("delegate", {"intent": "Below.", "turns": ["Yes."]})] * 3
    turns = [[*calls, ("echo", {"text": "x", "times": 1_000_000})], "Done."]
    lane = await shop.run("Go.", model=ScriptedModel(turns))
    page = (await web.get(f"lanes/{lane.id}")).text
    assert len(page) < 200_000
    assert "not counting 2 sub-lanes" in page
    assert all(f"lanes/{child}" in page for child in lane.state.children)
    assert "x" * 1_000_000 in (await web.get(f"lanes/{lane.id}?whole=1")).text


async def test_a_port_that_is_taken_is_named(web, host):
    with pytest.raises(OlaneError, match=f"port {web.base_url.port}"):
        await serve(host, web.base_url.port).__aenter__()


async def test_a_client_that_is_cut_off_by_the_end_cannot_come_back(web, host):
    async def come_back():
        with suppress(ConnectionResetError):
            await reader.read()
        writer.close()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", port)

    async with serve(host) as url:
        port = int(re.search(r":(\d+)/", url)[1])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readline()
        returning = asyncio.create_task(come_back())
    await returning
