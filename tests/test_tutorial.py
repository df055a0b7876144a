"""The tutorial, followed to the letter in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fake_anthropic import text, turn, use

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def as_script(page):
    """Each listing is saved under its title, and each other block is typed into the shell."""
    for language, title, body in BLOCK.findall(page):
        assert title or language == "sh"
        yield f"printf %s {shlex.quote(body)} > {title}" if title else body


@pytest.mark.outside
def test_the_tutorial_ends_with_an_installed_plugin_that_works(tmp_path, api):
    api.script = [turn(use("add_todo", {"text": "Buy milk"})), turn(text("It is on your list."))]
    (folder := tmp_path / "empty").mkdir()
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    path = f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"  # without our own olane and pytest
    done = subprocess.run(
        ["sh", "-e", "-c", "\n".join(as_script(page))],
        cwd=folder,
        env=os.environ | {"PATH": path, "OLANE_CLONE": str(ROOT)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    assert re.search(r"capability\.todo .*capabilities", done.stdout)
    assert "3 passed" in done.stdout
    assert done.stdout.endswith("It is on your list.\n- [ ] Buy milk\n")
    assert len((folder / "olane_todo.py").read_text().splitlines()) < 35
