"""Threads, forks, handoffs and files travel in an export, and a forged one reaches nothing."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import pytest
from applications_support import PDF, PNG, Bank, Parrot, running, said

from helpers import Gate
from olane import Call, File, LaneFailedError, LaneNode, OlaneError, tool, workflow
from olane.kit import Journal, cid_text
from olane.plugins.archive import _car, export_lane, import_lanes, verify, verify_file
from olane.records import Definition, LaneStatus, Link, Prompt, Recap, Setup, Start, Status, Turn

REFUND = [[("refund", {"cents": 5})]]


@tool(read_only=True)
async def scan() -> File:
    return File(PNG, "scan.png")


def team(model, *tools):
    return (
        LaneNode(
            "o://chat",
            model=model,
            tools=[scan, *tools],
            reach=["o://billing/intent"],
            offer=["handoff"],
        ),
        LaneNode("o://billing", model=Parrot("billing")),
    )


def talker():
    return Parrot(look=[[("scan", {})]], money=[[("handoff", {"to": "o://billing"})]], no=REFUND)


async def a_long_thread(host):
    """With files, a handoff, a regenerated turn, turns that had to queue, and a recap."""
    turn = {"thread": "t", "scope": "ann"}
    await host.lanes.run("look", "o://chat", files=[File(PDF, "a.pdf")], **turn)
    await host.lanes.run("money", "o://chat", **turn)
    await (await host.lanes.run("look", "o://chat", **turn)).fork(thread="t")
    queued = [await host.lanes.create_lane(f"m{n}", "o://chat", **turn) for n in range(16)]
    for lane in queued:
        await lane.wait()
    assert all(lane.state.start.after for lane in queued[1:])
    assert any(lane.state.recap for lane in queued)
    return queued[-1]


@pytest.fixture
def export(tmp_path):
    return tmp_path / "lane.car"


async def test_a_thread_goes_on_in_another_store_just_as_it_would_have(store_url, export):
    model = talker()
    async with running("memory:", *team(model)) as host:
        last = await a_long_thread(host)
        exported = await export_lane(host, last.id, export)
        assert set(exported.lanes) == {info.id for info in await host.lanes.list()}
        messages = await host.lanes.messages("t", scope="ann")
        await host.lanes.run("next", "o://chat", thread="t", scope="ann")
    assert set((await verify_file(export)).lanes) == set(exported.lanes)
    async with running(store_url, *team(model)) as host:
        for _ in range(2):
            await import_lanes(host, export, threads=True)
        assert await verify(host, last.id) == exported
        assert await host.lanes.messages("t", scope="ann") == messages
        first = await host.lanes.load(messages[0]["lane"])
        assert await first.files() == [File(PDF, "a.pdf"), File(PNG, "scan.png")]
        await host.lanes.run("next", "o://chat", thread="t", scope="ann")
    assert model.requests[-1] == model.requests[-2]


@pytest.mark.outside
async def test_javascript_reads_its_files_and_links(export):
    async with running("memory:", *team(talker())) as host:
        exported = await export_lane(host, (await a_long_thread(host)).id, export)
    shutil.copy(Path(__file__).parents[1] / "durability" / "read_car.mjs", export.parent)
    packages = ["@ipld/car@5.4.7", "@ipld/dag-cbor@10.0.2", "multiformats@14.0.8"]
    install = ["npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", *packages]
    for command in (install, ["node", "read_car.mjs", export.name]):
        output = await asyncio.to_thread(subprocess.check_output, command, cwd=export.parent)
    found = json.loads(output)
    assert (found["roots"][0], set(found["lanes"])) == (exported.cid, set(exported.lanes))
    assert list(found["blocks"]) == list(found["blocks"].values())
    assert set(found["reached"]) == set(found["blocks"]) > {File(PDF).cid, File(PNG).cid}


async def test_imported_turns_leave_a_live_thread_of_their_name_alone(store_url, export):
    bank = Bank()
    async with running("memory:", *team(talker(), bank.refund)) as host:
        ended = await host.lanes.run("theirs", "o://chat", thread="t")
        waiting = await host.lanes.run("no", "o://chat", thread="t")
        await export_lane(host, waiting.id, export)
    async with running(store_url, *team(talker(), bank.refund)) as host:
        await host.lanes.run("ours", "o://chat", thread="t")
        with pytest.raises(OlaneError, match="already has a thread 't'"):
            await import_lanes(host, export, threads=True)
        await import_lanes(host, export)
        await host.lanes.run("more", "o://chat", thread="t")
        await (await host.lanes.load(waiting.id)).cancel()
        assert (await (await host.lanes.load(ended.id)).follow_up("aside")).thread is None
        assert await said(host, "t") == ["ours", "parrot: ours", "more", "parrot: more"]

        await host.lanes.run("on", "o://chat", previous=ended.id, thread="u")
        assert await said(host, "u") == ["theirs", "parrot: theirs", "on", "parrot: on"]


async def test_a_fork_takes_along_a_source_that_went_on_or_has_not_ended(store_url, export):
    bank = Bank()
    script = Parrot(go=[[("pay", {"cents": 1})], *REFUND])
    async with running("memory:", *team(script, *bank.tools)) as host:
        source = await host.lanes.run("go", "o://chat")
        fork = await source.fork(step=2, model=Parrot("other"))
        assert (await export_lane(host, fork.id, export)).lanes == (fork.id, source.id)
    async with running(store_url, *team(script, *bank.tools)) as host:
        assert (await import_lanes(host, export)).cid == fork.cid
        await host.lanes.run("thanks", "o://chat", previous=fork.id, model=(model := Parrot()))
        assert model.seen[:3] == ["go", "pay", "paid 1"]


async def test_a_fork_of_a_workflow_takes_along_the_calls_that_it_kept(store_url, export):
    bank = Bank()

    @workflow
    async def settle(call: Call) -> list[str]:
        label = await call.spawn("label", files=[await call.tool(scan)])
        return [label.result, await call.tool(bank.refund, cents=5)]

    async with running("memory:", *team(Parrot(), settle, bank.refund)) as host:
        source = await host.lanes.run_workflow("o://chat", "settle")
        await source.cancel()
        fork = await source.fork()
        await export_lane(host, fork.id, export)
    async with running(store_url, *team(Parrot(), settle, bank.refund)) as host:
        await import_lanes(host, export)
        lane = await host.lanes.resume(fork.id)
        await lane.approve(lane.waiting_on[0].call)
        assert (await lane.wait()).result == ["parrot: label", "refunded 5"]


async def test_a_turn_that_is_still_queued_takes_along_the_one_ahead(store_url, export):
    gate = Gate()
    async with running("memory:", *team(Parrot(slow=[[("block", {})]]), gate.tool)) as host:
        ahead = await host.lanes.submit("slow", "o://chat", thread="t")
        await gate.entered.wait()
        queued = await host.lanes.submit("next", "o://chat", thread="t")
        assert (await export_lane(host, queued.id, export)).lanes == (queued.id, ahead.id)
        gate.opened.set()
    async with running(store_url) as host:
        await import_lanes(host, export, threads=True)
        assert await said(host, "t") == ["slow", "", "next"]


@pytest.mark.parametrize("damage", ["UPDATE shared SET data = zeroblob(14)", "DELETE FROM shared"])
async def test_verify_and_export_read_the_files(tmp_path, export, damage):
    async with running(f"sqlite:///{tmp_path}/a.db", *team(talker())) as host:
        lane = await host.lanes.run("look", "o://chat")
    with closing(sqlite3.connect(tmp_path / "a.db")) as db, db:
        db.execute(f"{damage} WHERE data = ?", (PNG,))
    async with running(f"sqlite:///{tmp_path}/a.db") as host:
        for check in (verify(host, lane.id), export_lane(host, lane.id, export)):
            with pytest.raises(OlaneError, match=r"file 'scan\.png' is missing or altered"):
                await check


@pytest.mark.parametrize(("data", "cause"), [(PNG[::-1], "was altered"), (None, "is missing")])
async def test_an_export_whose_file_was_changed_or_left_out_is_refused(export, data, cause):
    async with running("memory:", *team(talker())) as host:
        await export_lane(host, (await host.lanes.run("look", "o://chat")).id, export)
        roots, blocks = _car.read(export, 2**30)
        blocks[File(PNG).attachment.data] = data
        _car.write(export, roots, [block for block in blocks.items() if block[1]])
        with pytest.raises(OlaneError, match=cause):
            await import_lanes(host, export)


class Forger:
    """Writes journals with right hashes and any links. It stands in for their store."""

    def __init__(self):
        self.roots = []
        self.blocks = {}

    def append(self, batch):
        self.blocks.update([*batch.blocks, *batch.shared.items()])

    async def lane(self, name, *records, **fields):
        usual = {"node": "o://chat", "caller": "o://x", "intent": name, "scope": '"eve"'}
        rules = {"capabilities": (), "reach": (), "max_cycles": 5}
        journal = Journal(name, self)
        start = Start(version=2, id=name, definition=Definition(), **usual, **rules, **fields)
        for record in (start, *records):
            journal.append(record)
        await journal.commit()
        self.roots.append(journal.head)
        return journal.head


def recap_of(file, oldest):
    shown = {"name": "a", "media_type": "x/y", "size": 1, "data": b64encode(file.data).decode()}
    return Recap(json.dumps([{"record": "notice", "text": "", "files": [shown]}]), oldest, 1, 1)


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        ("fork of a stranger", "links to lane 'victim', which is missing"),
        ("fork of another block", "has no such block"),
        ("fork past the end", "has no such block"),
        ("turn after a stranger", "links to lane 'victim', which is missing"),
        ("turn after a stranger's CID", "is missing"),
        ("queued behind a stranger", "that it does not continue"),
        ("fork queued behind a stranger", "that the export does not hold"),
        ("queued behind itself", "comes after itself"),
        ("recap of a stranger", "links to lane 'victim', which is missing"),
        ("stranger's file in a recap", "which no lane has"),
        ("stranger's file in a prompt", "which no lane has"),
        ("stranger's file in an intent", "is missing or altered"),
        ("last turn there can be", "out of range"),
    ],
)
async def test_a_forged_link_is_refused(store_url, export, forgery, cause):
    secret = File(PDF, "secret.pdf").attachment
    async with running(store_url, *team(Parrot())) as host:
        victim = await host.lanes.run("hi", "o://chat", id="victim", scope="ann", files=[File(PDF)])
        theirs = bytes(victim.to_cid())
        forger = Forger()
        own = await forger.lane("own")
        fork = {"previous": own, "previous_lane": "own", "previous_position": 1}
        records, fields = {
            "fork of a stranger": ([], fork | {"previous_lane": "victim"}),
            "fork of another block": ([], fork | {"previous": theirs}),
            "fork past the end": ([], fork | {"previous_position": 2}),
            "turn after a stranger": ([Turn(Link(own, "victim", 1))], {}),
            "turn after a stranger's CID": ([Turn(Link(theirs))], {}),
            "queued behind a stranger": ([], {"after": "victim"}),
            "fork queued behind a stranger": ([], fork | {"after": "victim"}),
            "queued behind itself": ([], {"after": "forged", "previous_lane": "forged"}),
            "recap of a stranger": ([Recap("[]", Link(own, "victim", 1), 1, 1)], {}),
            "stranger's file in a recap": ([recap_of(secret, Link(own))], {}),
            "stranger's file in a prompt": ([Prompt(Setup("m", "", ()), "x", files=(secret,))], {}),
            "stranger's file in an intent": ([], {"files": (secret,)}),
            "last turn there can be": ([], {"thread": "t", "turn": 2**63 - 1}),
        }[forgery]
        await forger.lane("forged", *records, **fields)
        _car.write(export, forger.roots, forger.blocks.items())
        with pytest.raises(OlaneError, match=cause):
            await import_lanes(host, export, scope="eve")
        assert [info.id for info in await host.lanes.list()] == ["victim"]


async def test_a_link_does_not_lead_to_a_stranger_who_took_the_id_later(store_url, export):
    forger = Forger()
    own = await forger.lane("own")
    ended = Status(LaneStatus.CANCELLED)
    forged = await forger.lane("forged", Turn(Link(own, "own", 1)), ended, thread="t", turn=1)
    _car.write(export, forger.roots, forger.blocks.items())
    model = Parrot()
    async with running(store_url, *team(model)) as host:
        await import_lanes(host, export, scope="eve", threads=True)
        await host.lanes.erase(["own"])
        await host.lanes.run("private", "o://chat", id="own", scope="ann")
        with pytest.raises(OlaneError, match="No lane 'own'"):
            await host.lanes.messages("t", scope="eve")
        with pytest.raises(LaneFailedError, match="No lane 'own'"):
            await host.lanes.run("tell", "o://chat", previous=cid_text(forged), model=model)
    assert len(model.requests) == 1
