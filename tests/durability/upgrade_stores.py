"""A copy of a store that Olane 0.1.0 wrote, and what that release reported of its lanes."""

import json
import shutil
from pathlib import Path

import pytest
from attrs import asdict
from upgrade_app import Ledger, application

from olane import Host

FIXTURES = Path(__file__).parent / "fixtures"


def reported(kind):
    return json.loads((FIXTURES / f"upgrade-1-{kind}.json").read_text())


class OldStore:
    def __init__(self, url, kind):
        self.url = url
        self.lanes = reported(kind)
        self.ledger = Ledger()

    def application(self, **options):
        return application(self.url, self.ledger, **options)

    @property
    def done(self):
        """The effects since the upgrade, without their keys."""
        return [what for what, _ in self.ledger.effects]

    def expected_effects(self, lane_id):
        """Those that the release went on to make, with their idempotency keys, in any order."""
        return sorted(self.lanes[lane_id]["then"]["effects"])

    async def check_whole(self):
        """Every lane and value reads as the release reported it."""
        async with Host(store=self.url, adopt=False) as host:
            infos = await host.lanes.list(limit=None)
            added = {"blocked": None, "thread": None, "turn": 0, "spending": None}
            expected = [lane["info"] | added for lane in self.lanes.values()]
            for info in expected:
                if info["id"] in ("children", "side-by-side"):
                    info["tokens"] -= 10  # those of a sub-lane, which the release counted twice
            assert [asdict(info) for info in infos] == expected
            total = (await host.lanes.costs()).total
            assert (total.cost, total.unpriced) == (None, len(infos))
            assert total.tokens == sum(info.tokens for info in infos)
            for lane_id, expected in self.lanes.items():
                lane = await host.lanes.load(lane_id)
                waits = await lane.open_waits()
                assert lane.cid == expected["head"]
                assert lane.as_json()["result"] == expected["result"]
                assert lane.error == expected["error"]
                assert [step.type for step in lane.sequence] == expected["steps"]
                assert [wait.id for _, wait in waits] == [wait[-1] for wait in expected["waits"]]
            assert await host.use("o://lane", "get", {"key": "greeting"}) == {"text": "héllo"}


@pytest.fixture(name="old")
def old_sqlite_store(tmp_path):
    shutil.copy(FIXTURES / "upgrade-1.sqlite", tmp_path / "old.db")
    return OldStore(f"sqlite:///{tmp_path / 'old.db'}", "sqlite")
