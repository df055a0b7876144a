import json
import shlex
import subprocess
import tomllib

import pytest
from agents_support import cli

from olane.plugins.agents import Broker

THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo olane-hook é"}]}
SETTINGS = {"model": "opus", "hooks": {"Stop": [THEIRS], "PreToolUse": [THEIRS]}}
CONFIG = '# Mine\nmodel = "x"  # too\n\n[mcp_servers.theirs]\ncommand = "theirs"\n'


@pytest.fixture(autouse=True)
def default_home(monkeypatch, olane_home):
    """The broker's home is then under HOME, whose path has a space and a quote."""
    monkeypatch.delenv("OLANE_HOME")


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """The only folder on PATH, so that it does not matter which agents this machine has."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture
def files(user_home):
    texts = {
        ".claude/settings.json": json.dumps(SETTINGS, indent=2, ensure_ascii=False) + "\n",
        ".claude.json": json.dumps({"mcpServers": {"theirs": {"command": "theirs"}}}, indent=2),
        ".codex/hooks.json": json.dumps(SETTINGS, indent="\t", ensure_ascii=False) + "\n",
        ".codex/config.toml": CONFIG,
    }
    for name, text in texts.items():
        (user_home / name).parent.mkdir(exist_ok=True)
        (user_home / name).write_bytes(text.encode())
    return [user_home / name for name in texts]


def contents(files):
    return [path.read_bytes() for path in files]


@pytest.mark.parametrize(("bom", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_installing_twice_and_uninstalling_gives_the_same_bytes_back(files, bom, newline):
    pytest.importorskip("mcp")
    for path in files:
        path.write_bytes(bom + path.read_bytes().replace(b"\n", newline))
    before = contents(files)
    assert cli("install", "--dry-run", "--json")["files"] == [str(path) for path in files]
    assert contents(files) == before
    assert [len(cli("install", "--json")["files"]) for _ in range(2)] == [4, 0]
    for path in (files[0], files[2]):
        hooks = json.loads(path.read_bytes())["hooks"]
        assert (hooks["PreToolUse"], hooks["Stop"][0], len(hooks["Stop"])) == ([THEIRS], THEIRS, 2)
    servers = tomllib.loads(files[3].read_text("utf-8-sig"))["mcp_servers"]
    assert list(servers) == ["theirs", "olane_agents"]
    cli("uninstall")
    assert contents(files) == before


def test_the_installed_command_works_in_a_shell_with_no_environment(user_home):
    cli("install", "codex")
    hooks = json.loads((user_home / ".codex/hooks.json").read_text())["hooks"]
    event = b'{"session_id": "s1", "hook_event_name": "Stop"}'
    subprocess.run(hooks["Stop"][0]["hooks"][0]["command"], shell=True, input=event, env={})
    with Broker(user_home / ".olane") as broker:
        assert broker.session("s1").kind == "codex"
    cli("uninstall")
    assert [path.name for path in user_home.iterdir() if path.name != ".olane"] == [".codex"]
    assert list((user_home / ".codex").iterdir()) == []


def test_an_earlier_install_is_replaced_even_inside_a_group_of_theirs(files):
    old = {"type": "command", "command": shlex.join(["/old place/olane-hook", "codex"])}
    mixed = THEIRS | {"hooks": [old, *THEIRS["hooks"]]}
    files[2].write_text(json.dumps({"hooks": {"Stop": [mixed], "PreCompact": [{"hooks": [old]}]}}))
    cli("install")
    assert "old place" not in files[2].read_text()
    cli("uninstall")
    assert json.loads(files[2].read_text()) == {"hooks": {"Stop": [THEIRS]}}


@pytest.mark.parametrize(
    ("index", "content", "cause"),
    [
        (0, b'{"hooks": {},}', "line 1"),
        (0, b"[]", "JSON object"),
        (0, b'{"hooks": []}', "'hooks' is not an object"),
        (1, '{"a": 1}'.encode("utf-16"), "not UTF-8"),
        (2, b'{"hooks": {"Stop": {}}}', "hooks.Stop is not a list"),
        (2, b'{"hooks": {}, "hooks": {}}', "twice"),
        (3, b"model = ", "Invalid value"),
    ],
)
def test_a_malformed_file_is_named_and_no_file_is_touched(files, index, content, cause):
    files[index].write_bytes(content)
    before = contents(files)
    error = cli("install", "--json", status=1)["error"]
    assert str(files[index]) in error
    assert cause in error
    assert contents(files) == before


def test_what_codex_adds_around_our_table_is_kept(files):
    pytest.importorskip("mcp")
    cli("install")
    ours = '\n[mcp_servers.olane_agents.tools.delegate]\napproval_mode = "approve"\n'
    theirs = '\n# Trust\n[hooks.state."a:stop:0:0"]\ntrusted_hash = "x"\n'
    files[3].write_text(files[3].read_text() + ours + theirs)
    assert cli("install", "--json")["files"] == []
    cli("uninstall")
    assert files[3].read_text() == CONFIG + theirs


def test_servers_in_an_inline_table_are_refused_before_any_change(files):
    pytest.importorskip("mcp")
    files[3].write_text('mcp_servers = { theirs = { command = "theirs" } }\n')
    before = contents(files)
    assert "[mcp_servers.NAME]" in cli("install", "--json", status=1)["error"]
    assert contents(files) == before


def test_a_moved_and_linked_settings_file_keeps_its_link_and_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    (real := tmp_path / "dotfile").write_text("{}")
    real.chmod(0o640)
    (tmp_path / "settings.json").symlink_to(real)
    cli("install", "claude-code")
    assert "olane-hook" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640


def test_the_doctor_says_what_is_missing_and_proves_delivery(user_home):
    pytest.importorskip("mcp")

    def failures(*kinds):
        checks = cli("doctor", *kinds, "--json", status=1)
        return {check["name"]: check["detail"] for check in checks if not check["ok"]}, checks

    assert "olane agents install" in failures()[0]["claude-code hooks"]
    cli("install", "claude-code")
    assert "codex: Skipped, since it is not wired in" in cli("doctor").stdout
    cli("install")
    failed, checks = failures("codex")
    assert list(failed) == ["codex trust"]
    assert {"codex delivery", "codex MCP server"} < {check["name"] for check in checks}
    assert cli("list", "--all", "--json") == cli("log", "--json") == []
    (user_home / ".olane/agents.db").write_bytes(b"junk" * 500)
    (user_home / ".claude.json").unlink()
    assert "not a database" in failures("claude-code")[0]["mail file"]


def test_the_doctor_skips_an_agent_that_the_user_does_not_have(user_home, programs):
    pytest.importorskip("mcp")
    (programs / "claude").touch(0o700)
    cli("install")
    said = cli("doctor").stdout
    assert "codex: Skipped, since it was not found" in said
    assert "ok    claude-code delivery" in said
    (user_home / ".codex/sessions").mkdir()
    assert "FAIL  codex trust" in cli("doctor", status=1).stdout
