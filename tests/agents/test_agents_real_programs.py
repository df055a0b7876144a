import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PACKAGES = "@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4"
# The PID namespace ends every process in it, Codex's daemon included, with the first.
ISOLATED = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"


@pytest.fixture
def user_home():
    """npm needs the real HOME, for its settings. The programs get another one below."""


@pytest.mark.outside
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")
def test_mail_arrives_in_the_requests_of_the_real_programs():
    """Fresh copies of Claude Code and Codex, wired by `olane agents install`, on loopback only."""
    # Codex sets itself up only in part when its home is under /tmp.
    with tempfile.TemporaryDirectory(prefix="olane-", dir="/var/tmp") as folder:
        subprocess.run(["npm", "install", "--prefix", folder, *PACKAGES], check=True, timeout=300)
        (home := Path(folder, "my home")).mkdir()
        tools = Path(folder, "node_modules/.bin"), Path(shutil.which("node")).parent
        path = os.pathsep.join([*map(str, tools), os.defpath])
        as_root = ["--map-root-user"] if os.geteuid() else []
        script = Path(__file__).with_name("agents_real_programs.py")
        done = subprocess.run(
            [*ISOLATED, *as_root, sys.executable, "-B", script],
            env={"HOME": str(home), "PATH": path},
            cwd=home,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed:") == 17
