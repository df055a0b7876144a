"""The commands that verify, move, rerun and delete lanes."""

import json
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from olane import run
from olane.plugins.cli.main import command
from olane.plugins.stores.sqlite.store import SqliteStore
from olane.testing import ScriptedModel

TOOLS = """
from pathlib import Path

from olane import hookimpl, tool
from olane.testing import ScriptedModel

@tool(read_only=True)
def price() -> str:
    return Path("price").read_text()

@tool
def mail() -> None:
    Path("mailed").touch()

@hookimpl
def olane_models():
    turns = [[("mail", {}), ("price", {})], "Done.", "Again."]
    return {"scripted": lambda _: ScriptedModel(turns)}
"""
RUN = "run", "Go.", "--tools", "tools.py", "--model", "scripted"


@pytest.fixture
def olane(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("tools.py").write_text(TOOLS)
    Path("price").write_text("5")

    def olane(*words, status=0):
        done = CliRunner().invoke(command, words, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout) if "--json" in words else done.output

    return olane


def test_a_lane_moves_to_another_store_and_verifies_there(olane):
    lane, other = olane(*RUN, "--json"), ("--store", "sqlite:///other.db")
    assert f"Exported {lane['cid']}: 1 lane" in olane("export", lane["id"][:8], "lane.car")
    assert f"Verified {lane['cid']}" in olane("verify", "lane.car")
    assert "There is no store at" in olane("verify", lane["cid"], *other, status=1)
    assert olane("import", "lane.car", *other, "--json")["lanes"] == [lane["id"]]
    assert olane("verify", lane["cid"], *other, "--json") == olane("verify", "lane.car", "--json")
    assert olane("replay", lane["cid"], *other, "--json")["sequence"] == lane["sequence"]


def test_an_export_is_verified_under_any_name(olane):
    olane("export", olane(*RUN, "--json")["id"], "backup.bin")
    assert "Verified" in olane("verify", "backup.bin")


def test_a_bad_archive_is_an_error_that_names_the_cause(olane):
    olane("export", olane(*RUN, "--json")["id"], "lane.car")
    assert "over the limit" in olane("import", "lane.car", "--max-bytes", "10", status=1)
    Path("lane.car").write_bytes(Path("lane.car").read_bytes()[:-9])
    for verb in ("verify", "import"):
        assert "truncated" in olane(verb, "lane.car", "--json", status=1)["error"]


def test_rerun_skips_side_effects_without_a_yes_and_fails_on_a_difference(olane):
    rerun = "rerun", olane(*RUN, "--json")["id"], "--tools", "tools.py"
    Path("mailed").unlink()
    assert "Skipped call 1.1, mail()" in olane(*rerun)
    assert not Path("mailed").exists()
    assert olane(*rerun, "--yes", "--json")["matched"] == ["1.1", "1.2"]
    assert Path("mailed").exists()
    Path("price").write_text("6")
    assert 'price() at o://agent, gave "6", not "5"' in olane(*rerun, status=1)
    assert olane(*rerun, "--json", status=1)["difference"]["now"] == {"result": "6"}


def test_delete_asks_for_cascade(olane):
    first = olane(*RUN, "--json")["id"]
    second = olane(*RUN, "--previous", first, "--json")["id"]
    assert "--cascade" in olane("delete", first, status=1)
    assert olane("delete", first, "--cascade", "--json") == {"deleted": [first, second]}
    assert "No lane" in olane("delete", first, status=1)


def test_prune_takes_an_age(olane):
    lane = olane(*RUN, "--json")["id"]
    assert "Deleted 0 lanes" in olane("prune")
    for age in ("30", "1M", "-1d", "1.5h"):
        assert "is not an age" in olane("prune", "--older-than", age, status=1)
    assert "Would delete 1 lane." in olane("prune", "--older-than", "0s", "--dry-run")
    assert olane("prune", "--older-than", "0 S", "--json")["deleted"] == [lane]


def test_erase_takes_a_scope_and_needs_a_yes(olane):
    lane = olane(*RUN, "--json")["id"]
    assert "must be JSON" in olane("erase", "--scope", "tenant", status=1)
    assert "Erased 0 lanes" in olane("erase", "--scope", '"tenant"', "--yes")
    assert "To erase 1 lane, 0 schedules" in olane("erase", "--scope", "null", status=1)
    assert "Would erase 1 lane" in olane("erase", "--scope", "null", "--dry-run")
    assert olane("erase", "--scope", "null", "--yes", "--json")["lanes"] == [lane]
    assert olane("lanes", "--json") == []


def test_erase_says_that_nothing_matched_and_fails_if_the_shell_took_the_quotes(olane):
    run("Go.", model=ScriptedModel(["Done."]), scope="7")
    for options in ([], ["--yes"], ["--dry-run"]):
        assert """write --scope '"7"'.""" in olane("erase", "--scope", "7", *options, status=1)
    assert "Erased 1 lane" in olane("erase", "--scope", '"7"', "--yes")
    assert 'No lane, schedule or value has the scope "7"' in olane(
        "erase", "--scope", '"7"', "--yes"
    )


def test_a_repeated_delete_purges_and_takes_no_lane_whose_id_starts_the_same(olane, monkeypatch):
    purged = []

    async def purge(store):
        purged.append(store)

    monkeypatch.setattr(SqliteStore, "purge", purge)
    for lane_id in ("order-1", "order-12", "order-13"):
        run("Go.", model=ScriptedModel(["Done."]), id=lane_id)
    for lane_id in ("order-1", "order-12", "order-13"):
        assert olane("delete", lane_id, "--json") == {"deleted": [lane_id]}
        purged.clear()
        assert "it is now finished" in olane("delete", "order-1", status=1)
        assert purged


def test_delete_takes_a_unique_prefix_of_a_uuid_or_a_cid(olane):
    first, second = (olane(*RUN, "--json") for _ in range(2))
    assert "could be any of" in olane("delete", "bafy", status=1)
    assert olane("delete", first["id"][:-2], "--json") == {"deleted": [first["id"]]}
    assert olane("delete", "bafy", "--json") == {"deleted": [second["id"]]}
