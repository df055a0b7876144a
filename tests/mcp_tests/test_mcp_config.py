"""The `mcpServers` file, as people save it and as they get it wrong."""

import json
import sys

import pytest

from olane import OlaneError
from olane.plugins.mcp import mcp_nodes
from olane.plugins.mcp._config import read_config
from olane.plugins.mcp._secrets import Secrets

CLEAN = """{
  "mcpServers": {
    "files": {"command": "npx", "args": ["-y", "a//b,]", "é"], "env": {"PORT": "80"}},
    "wiki": {"url": "https://wiki.example/mcp", "headers": {"X-Key": "hunter2hunter2"}}
  }
}
"""
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "comments": CLEAN.replace("{\n", '{ // the "team\n /* a\n b */').encode(),
    "last commas": CLEAN.replace('"]', '",]').replace("}}\n", "}}, // end\n").encode(),
    "letter case": CLEAN.replace("mcpS", "MCP_s").replace("command", "Command").encode(),
    "servers": CLEAN.replace("mcpServers", "servers").encode(),
    "a number": CLEAN.replace('"80"', "80").encode(),
    "a type": CLEAN.replace('"url"', '"type": "streamable-http", "serverUrl"').encode(),
    "empty settings": CLEAN.replace('"url"', '"cwd": null, "autoApprove": [], "url"').encode(),
    "disabled": CLEAN.replace('"wiki"', '"x": {"disabled": true, "url": "${NO}"}, "wiki"').encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "mcp.json").write_bytes(data)
        return read_config(tmp_path / "mcp.json")

    return read


def test_a_clean_file_gives_its_servers(read):
    files, wiki = read(CLEAN.encode())
    assert (files.address, files.type, files.args) == ("o://files", "stdio", ["-y", "a//b,]", "é"])
    assert (wiki.type, wiki.headers) == ("http", {"X-Key": "hunter2hunter2"})
    assert "hunter2" not in repr(wiki)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form, caplog):
    assert read(SAVED[form]) == read(CLEAN.encode())
    assert not caplog.text


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"npx",', '"npx"', "line 3, column 32"),
        ('"npx"', '"C:\\Users"', "line 3"),
        ('"wiki"', "“wiki”", "line 4"),
        ("mcpServers", "mcpServer", "not 'mcpServer'"),
        ('"wiki"', '"files"', "'files' is there twice"),
        ('"wiki"', '"files "', "would both be o://files"),
        ('"wiki"', '"?"', "mcpServers.? needs a name"),
        ("command", "comand", "mcpServers.files.comand is not a setting. Did you mean command?"),
        ('"npx"', '["npx"]', "mcpServers.files.command must be text"),
        ('"command": "npx",', "", "mcpServers.files must have either"),
        ('["-y", "a//b,]", "é"]', '"-y"', "mcpServers.files.args must be a list"),
        ('"-y"', "null", "mcpServers.files.args[0] must be text"),
        ('"80"', '"${NO_SUCH}"', "files.env.PORT needs the environment variable NO_SUCH"),
        ('"80"', '"${input:key}"', "files.env.PORT has a ${...} that is not"),
        ('"PORT"', '"KEY=hunter2"', "files.env has a name that is not allowed, in entry 1"),
        ("2hunter2", "2\\nHost: x", "wiki.headers.X-Key has a character"),
        ("https://wiki", "hunter2@wiki", "mcpServers.wiki.url must be a URL"),
        ('"url"', '"type": "ws", "url"', "mcpServers.wiki.type must be"),
        ('"url"', '"disabled": "no", "url"', "wiki.disabled (or enabled) must be true or false"),
        ('"url"', '"timeoutSeconds": NaN, "url"', "wiki.timeoutSeconds must be a number"),
        ('"url"', '"timeoutSeconds": 0, "url"', "wiki.timeoutSeconds must be a number"),
    ],
)
def test_a_mistake_is_named_by_line_or_key(read, old, new, named):
    with pytest.raises(OlaneError, match=r"mcp\.json") as raised:
        read(CLEAN.replace(old, new).encode())
    assert named in raised.value.message
    assert "hunter2" not in raised.value.message
    assert raised.value.__context__ is None


def test_a_file_that_cannot_be_read_says_why(read, tmp_path):
    with pytest.raises(OlaneError, match="not UTF-8"):
        read(CLEAN.encode("cp1252"))
    with pytest.raises(OlaneError, match=r"none\.json cannot be read: No such file"):
        read_config(tmp_path / "none.json")


def test_the_settings_of_other_programs_are_named_as_ignored(read, caplog):
    read(CLEAN.replace('"url"', '"autoApprove": ["edit"], "timeout": 60, "url"').encode())
    assert "mcpServers.wiki: ignoring 'autoApprove', 'timeout'." in caplog.text


def test_variables_are_filled_in_once_and_numbers_stay_as_written(read, monkeypatch):
    monkeypatch.setenv("ONE", "${TWO}")
    args = '["${ONE}", "${env:ONE}", "${TWO:-two}", "$ONE", 1.10, true]'
    (server,) = read(b'{"mcpServers": {"My Files": {"command": "x", "args": %s}}}' % args.encode())
    assert server.args == ["${TWO}", "${TWO}", "two", "$ONE", "1.10", "true"]
    assert server.address == "o://My-Files"


def test_a_secret_is_found_in_its_parts_and_its_spellings():
    named = {"Authorization": "Bearer t0ken", "DB": "pg://u:pw/x", "URL": "pg://me:s3cret@db/x"}
    secrets = Secrets([*named.items(), ("PIN", "4711"), ("DEBUG", "1"), ("KEY", 'a"b c/d')])
    said = {"t0ken": ["s3cret", 4711, "1", json.dumps('a"b c/d'), "a%22b%20c%2Fd"]}
    assert secrets.hide(said) == {"[Authorization]": ["[URL]", "[PIN]", "1", '"[KEY]"', "[KEY]"]}


def test_a_schema_loses_its_secrets_and_keeps_its_meaning():
    secrets = Secrets([("SSL", "required"), ("ROLE", "customer"), ("KEY", "hunter2")])
    schema = {"required": ["customer"], "properties": {"customer": {"default": "hunter2"}}}
    hidden = schema | {"properties": {"customer": {"default": "[KEY]"}}}
    assert secrets.hide_in_schema(schema) == hidden


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(OlaneError, match=r'pip install "\.\[mcp\]"'):
        mcp_nodes({"mcpServers": {}})
