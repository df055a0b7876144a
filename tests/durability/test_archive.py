"""Export, import and verify."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import dag_cbor
import libipld
import pytest
from family import Shop, run_family
from hypothesis import given, settings
from hypothesis import strategies as st
from multiformats import CID, varint

from helpers import Gate
from olane import Call, ErrorCode, Host, OlaneError, tool
from olane._journal.codec import cid_of
from olane.plugins.archive import _car, export_lane, import_lanes, verify, verify_file
from olane.testing import ScriptedModel

HERE = Path(__file__).parent
SAMPLE = HERE / "fixtures" / "journal-1.car"


async def stories(host):
    lanes = [await host.lanes.replay(info.cid) for info in await host.lanes.list()]
    return {lane.cid: [event.as_json() async for event in lane.events()] for lane in lanes}


async def assert_refused(path, cause, **options):
    async with Host(store="memory:", only=["store.memory"]) as host:
        with pytest.raises(OlaneError, match=cause):
            await import_lanes(host, path, **options)
        assert await host.store.usage() == {"lanes": 0, "values": 0, "bytes": 0}


async def test_an_export_holds_predecessors_and_sub_lanes_and_imports_whole(host, site):
    lane, path = await run_family(host), site.folder / "lane.car"
    exported = await export_lane(host, lane.id, path)
    assert (exported.cid, len(exported.lanes)) == (lane.cid, 3)
    assert path.stat().st_mode & 0o777 == 0o600
    async with site.host() as other:
        for _ in range(2):
            assert await import_lanes(other, path) == exported
        assert await stories(other) == await stories(host)
        assert await verify(other, lane.cid) == await verify_file(path) == exported
        await export_lane(other, lane.id, site.folder / "again.car")
    assert (site.folder / "again.car").read_bytes() == path.read_bytes()


async def test_an_imported_lane_can_be_followed_up(host, play, site):
    lane = await play(["One."])
    await export_lane(host, lane.id, site.folder / "lane.car")
    async with site.host(["One.", "Two."], []) as other:
        await import_lanes(other, site.folder / "lane.car")
        assert (await other.lanes.run("And?", "o://shop", previous=lane.cid)).result == "Two."


async def test_an_imported_lane_stays_still_until_it_is_resumed_and_needs_its_own_approval(site):
    """Anyone can write a journal that says "approved"."""
    slow, gated = Gate(read_only=True), tool(lambda: "ran", name="gated", requires_approval=True)
    turns, path = [[("block", {}), ("gated", {})], "Done."], site.folder / "lane.car"

    async def block(call: Call) -> str:
        await call.ask("Ready?")
        return await slow.tool.function()

    tools = [tool(block, read_only=True), gated]
    async with site.host(turns, tools, store="memory:") as host:
        lane = await host.lanes.run("Do it.", "o://shop")
        await lane.approve()
        await lane.answer("Yes.")
        await host.lanes.take_over(lane.id)
        await slow.entered.wait()
        await lane.store()
        await export_lane(host, lane.id, path)
    slow.opened.set()
    async with site.host(turns, tools, adopt=True) as host:
        await import_lanes(host, path)
        imported = await (await host.lanes.load(lane.id)).wait()
        assert (imported.status, slow.calls) == ("running", 1)
        assert await host.store.claimable(["o://shop"], 9) == []
        assert [wait.kind for wait in (await host.lanes.resume(lane.id)).waiting_on] == ["approval"]


async def test_a_waiting_lane_is_exported_with_its_waiting_sub_lane(host, play, tmp_path):
    @tool(idempotent=True)
    async def delegate(call: Call) -> None:
        await call.spawn("Ask.", model=ScriptedModel([[("block", {})]]))

    lane = await play([[("delegate", {})]], [delegate, Gate(requires_approval=True).tool])
    exported = await export_lane(host, lane.id, tmp_path / "lane.car")
    assert exported.lanes == (lane.id, lane.waiting_on[0].lane)
    assert await verify_file(tmp_path / "lane.car") == exported


async def test_an_import_that_clashes_with_a_stored_lane_stores_nothing(host, play):
    ids = (await verify_file(SAMPLE)).lanes
    await play(["Mine."], id=ids[-1])
    with pytest.raises(OlaneError, match=f"has another lane {ids[-1]}"):
        await import_lanes(host, SAMPLE)
    assert len(await host.lanes.list()) == 1


async def test_an_export_does_not_overwrite_another_kind_of_file(host, play, tmp_path):
    lane, notes = await play(["Done."]), tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(OlaneError, match="left alone"):
        await export_lane(host, lane.id, notes)
    with pytest.raises(OlaneError, match="cannot be written"):
        await export_lane(host, lane.id, tmp_path / "none" / "lane.car")
    assert notes.read_text() == "mine"


def section(data):
    return varint.encode(len(data)) + data


def header(**fields):
    return section(dag_cbor.encode(fields))


def car(*blocks):
    """An archive with right hashes, whose root is the last block."""
    roots = [CID.decode(cid_of(blocks[-1]))]
    return header(version=1, roots=roots) + b"".join(section(cid_of(b) + b) for b in blocks)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:30], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[: 1 + data[0]], "truncated, or was altered: block bafyrei"),
        (lambda data: data.replace(b"teapot", b"teacup"), r"Block bafyrei\w+ was altered"),
        (lambda data: data.replace(b"\n", b"\r\n"), "altered|truncated"),
        (lambda data: data + section(cid_of(b"\xa0") + b"\xa0"), "belongs to none"),
        (lambda data: data + varint.encode(2**60), "truncated"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: b"PK\x03\x04" + data[20:], "not a CAR"),
        (lambda data: header(version=2) + data, "version 2"),
        (lambda data: header(version=1, roots=[]), "names no lane"),
        (lambda data: car(b"\xa0"), "not a record"),
        (lambda data: car(b"\x80"), "not a record"),
        (
            lambda data: car(dag_cbor.encode({"id": "a", "prev": None, "previous": b""})),
            "not a rec",
        ),
        (lambda data: car(b"\xa2\x61b\x01\x61a\x01"), "not strict DAG-CBOR"),
        (lambda data: car(b"\x81" * 100_000 + b"\x01"), "not strict DAG-CBOR"),
        (lambda data: car(b"\x9b" + b"\x7f" * 8), "not strict DAG-CBOR"),
    ],
)
async def test_a_damaged_archive_is_refused_by_cause(tmp_path, damage, cause):
    (tmp_path / "bad.car").write_bytes(damage(SAMPLE.read_bytes()))
    await assert_refused(tmp_path / "bad.car", cause)


async def test_an_oversize_archive_is_refused_unread(tmp_path):
    with (tmp_path / "huge.car").open("wb") as file:
        file.truncate(2**30 + 1)
    await assert_refused(tmp_path / "huge.car", "over the limit of 1,073,741,824")
    await assert_refused(SAMPLE, "max_bytes", max_bytes=SAMPLE.stat().st_size - 1)


async def test_what_is_not_a_file_is_refused(tmp_path):
    await assert_refused(tmp_path / "none.car", "cannot be read: No such file")
    await assert_refused(tmp_path, "cannot be read: Is a directory")


@pytest.mark.outside
@settings(max_examples=200)
@given(st.data())
def test_any_cut_or_changed_byte_is_refused(tmp_path_factory, data):
    whole, path = bytearray(SAMPLE.read_bytes()), tmp_path_factory.getbasetemp() / "any.car"
    place = data.draw(st.integers(0, 70) | st.integers(0, len(whole) - 1))
    if data.draw(st.booleans()):
        del whole[place:]
    else:
        whole[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(whole)
    asyncio.run(assert_refused(path, "is refused"))


def forged(blocks, target, change):
    """The blocks with one changed, and every link after it made right again."""
    renamed, made = {}, {}

    def rewrite(cid):
        if cid not in renamed:
            fields = libipld.decode_dag_cbor(blocks[cid])
            fields = {k: rewrite(v) if type(v) is bytes else v for k, v in fields.items()}
            data = libipld.encode_dag_cbor(change(fields) if cid == target else fields)
            renamed[cid] = cid_of(data)
            made[renamed[cid]] = data
        return renamed[cid]

    return rewrite, made


ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 2**63, 1.5, b"", b"\x01\x71", [], [[]], {}, {"a": 1}),
        *("", "x", "{", "[]", "null", "\0", "[" * 999, "waiting", "completed", "stop", "child"),
    ]
)


@pytest.mark.outside
@settings(max_examples=100)
@given(st.data())
def test_a_forgery_with_right_hashes_is_refused_or_reads_back_whole(tmp_path_factory, data):
    (root,), blocks = _car.read(SAMPLE, 2**30)
    target = data.draw(st.sampled_from(list(blocks)))
    key = data.draw(st.sampled_from([*libipld.decode_dag_cbor(blocks[target]), "extra"]))
    value = data.draw(ODD_VALUES)
    rewrite, made = forged(blocks, target, lambda fields: fields | {key: value})
    path = tmp_path_factory.getbasetemp() / "forged.car"
    _car.write(path, [rewrite(root)], made.items())

    async def try_it():
        store = f"sqlite:///{tmp_path_factory.mktemp('forged')}/lanes.db"
        async with Host(store=store, only=["store.sqlite"]) as host:
            try:
                imported = await import_lanes(host, path)
            except OlaneError as error:
                return error.code, await host.lanes.list()
            assert set((await verify(host, imported.cid)).lanes) <= set(imported.lanes)
            json.dumps(await stories(host))
            for each in imported.lanes:
                lane = await host.lanes.load(each)
                json.dumps([lane.as_json(), lane.get_execution_trace(), lane.agent_history])
        return None

    assert asyncio.run(try_it()) in (None, (ErrorCode.INVALID_PARAMETERS, []))


@pytest.mark.outside
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
async def test_the_javascript_libraries_agree_on_every_cid(host, tmp_path):
    lane = await run_family(host, Shop())
    exported = await export_lane(host, lane.id, tmp_path / "lane.car")
    packages = ["@ipld/car@5.4.7", "@ipld/dag-cbor@10.0.2", "multiformats@14.0.8"]
    install = ["npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", *packages]
    shutil.copy(HERE / "read_car.mjs", tmp_path)
    for command in (install, ["node", "read_car.mjs", "lane.car"]):
        output = await asyncio.to_thread(subprocess.check_output, command, cwd=tmp_path)
    found = json.loads(output)
    assert found["roots"] == [lane.cid]
    assert list(found["blocks"]) == list(found["blocks"].values())
    assert set(found["reached"]) == set(found["blocks"])
    assert len(found["blocks"]) == exported.blocks
    ours = {cid: [event["type"] for event in story] for cid, story in (await stories(host)).items()}
    assert {each["cid"]: each["records"] for each in found["lanes"].values()} == ours


@pytest.mark.parametrize("named", ["victim", "forged"])
async def test_an_imported_lane_cannot_answer_for_a_lane_that_it_merely_names(
    host, play, tmp_path, named
):
    gated = [[("block", {})]], [Gate(requires_approval=True).tool]
    lane = await play(*gated, id="forged", scope="mine")
    await export_lane(host, lane.id, path := tmp_path / "lane.car")
    await host.lanes.erase([lane.id])
    (root,), blocks = _car.read(path, 2**30)
    waits = [{"id": "lane:x", "kind": "lane", "call": "1.1", "lane": named}]
    rewrite, made = forged(blocks, root, lambda fields: fields | {"waits": waits})
    _car.write(path, [rewrite(root)], made.items())
    await play(*gated, id="victim", scope="theirs")
    await import_lanes(host, path, scope="mine")
    with pytest.raises(OlaneError, match=r"No lane 'victim'|none of its calls"):
        await (await host.lanes.load("forged", scope="mine")).approve()
    assert await host.store.signals("victim") == []


@given(st.data())
def test_the_check_of_a_block_agrees_with_dag_cbor_on_any_damage(data):
    link = CID.decode(cid_of(b"before"))
    block = bytearray(dag_cbor.encode({"prev": link, "text": "dprev", "time": 1, "cid": link}))
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(0, len(block) - 1))
        block[at : at + data.draw(st.integers(0, 1))] = data.draw(st.binary(max_size=2))
    try:
        dag_cbor.decode(block := bytes(block))
    except Exception:
        with pytest.raises(OlaneError, match="not strict DAG-CBOR"):
            _car.check_block(cid_of(block), block)
    else:
        _car.check_block(cid_of(block), block)


async def test_the_independent_decoder_is_given_the_very_bytes_of_each_block(
    host, site, monkeypatch
):
    lane, path = await run_family(host), site.folder / "lane.car"
    await export_lane(host, lane.id, path)
    blocks = set(_car.read(path, 2**30)[1].values())
    decode = dag_cbor.decode
    decoded = set()
    monkeypatch.setattr(dag_cbor, "decode", lambda data: decoded.add(data) or decode(data))

    await verify(host, lane.id)
    assert decoded == blocks
    decoded.clear()
    await verify_file(path)
    assert len(decoded - blocks) == 1  # the header
    assert decoded > blocks
