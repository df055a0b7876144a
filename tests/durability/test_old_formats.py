"""Files that earlier versions wrote. Add to them when a format changes; never replace them."""

import json
import re
import shutil
from pathlib import Path

import dag_cbor
from family import Shop, next_turn
from msgspec import Struct

from olane import records
from olane._journal.codec import TAGS
from olane.plugins.archive import import_lanes, verify
from olane.testing import FunctionModel

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected-1.json").read_text())


async def check_lanes(host, ids):
    for each in ids:
        lane, expected = await host.lanes.replay(each), EXPECTED["lanes"][each]
        blocks = await host.store.read(each)
        records = [dag_cbor.decode(data)["record"] for _, data in blocks]
        found = lane.as_json() | {"records": records}
        assert {key: found[key] for key in expected} == expected
        await verify(host, each)


async def test_an_export_of_journal_version_1_opens_whole(host):
    imported = await import_lanes(host, FIXTURES / "journal-1.car")
    assert (imported.cid, len(imported.lanes)) == (EXPECTED["export"], 3)
    await check_lanes(host, imported.lanes)


async def test_a_store_of_format_1_opens_whole_and_its_approved_lane_goes_on(site):
    shutil.copy(FIXTURES / "store-1.sqlite", site.path)
    async with site.host(model=FunctionModel(next_turn)) as host:
        assert [info.id for info in await host.lanes.list()] == list(EXPECTED["lanes"])
        await check_lanes(host, EXPECTED["lanes"])
        assert await host.use("o://lane", "get", {"key": "greeting"}) == {"text": "héllo"}
        shop = await host.start(Shop())
        assert (await host.lanes.resume("approved")).result == "Told."
        assert shop.done == ["notify"]


def test_the_fixtures_hold_every_record_of_version_1():
    held = {record for lane in EXPECTED["lanes"].values() for record in lane["records"]}
    assert len(held) == 10


def test_the_format_page_names_every_record_and_field():
    page = (Path(__file__).parents[2] / "docs" / "journal.md").read_text()
    parts = dict(re.findall(r"^### `?(\w+)`?\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL))
    classes = [cls for name, cls in vars(records).items() if name[0] != "_" and cls is not Struct]
    classes = [cls for cls in classes if isinstance(cls, type(Struct))]
    assert len(classes) == 24
    for cls in classes:
        documented = re.findall(r"^\| `(\w+)` \|", parts[TAGS.get(cls, cls.__name__)], re.MULTILINE)
        assert documented == list(cls.__struct_fields__), cls
