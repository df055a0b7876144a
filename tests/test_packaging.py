"""The package as users install it: outside the checkout, from a wheel and from a git URL."""

import re
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from fake_anthropic import text, turn, use

ROOT = Path(__file__).parents[1]


def run(*words, **options):
    done = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def install(source, clone, folder, extra=""):
    """The command in a new environment, beside a copy of the example. The clone is then removed."""
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
        assert {name.partition("/")[0] for name in names} == {"olane", "olane-0.1.0.dist-info"}
        assert {"olane/py.typed", "olane/prompts/evaluate.j2", "olane/plugins/cli/main.py"} < set(
            names
        )
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{clone}"
    venv.create(folder / "env", with_pip=True)
    run(folder / "env/bin/pip", "install", "--no-compile", f"olane{extra} @ {url}")
    shutil.copy(clone / "docs/examples/shop.py", folder)
    shutil.rmtree(clone)
    return folder / "env/bin/olane"


def check_the_answer(olane, done, folder):
    assert "Rotterdam" in done.stdout
    shown = run(olane, "show", re.search(r"olane show (\S+)", done.stderr)[1], cwd=folder).stdout
    assert re.search(r"execute +get_order .*A17.*execute +track_parcel .*ZX-4081", shown, re.DOTALL)


@pytest.mark.outside
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_no_extras_runs_and_shows_a_lane(source, clone, tmp_path, api):
    api.script = [
        turn(use("get_order", {"order_id": "A17"})),
        turn(use("track_parcel", {"tracking_number": "ZX-4081"})),
        turn(text("In Rotterdam.")),
    ]
    olane = install(source, clone, tmp_path)
    done = run(olane, "run", "Where is order A17?", "--tools", "shop.py", cwd=tmp_path)
    check_the_answer(olane, done, tmp_path)
    assert "FAILED" not in run(olane, "plugins").stdout
    assert "failed to load" not in run(olane, "--help").stdout.replace("why any failed", "")


@pytest.mark.local_model
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_answers_on_the_local_model(source, clone, tmp_path):
    olane = install(source, clone, tmp_path, "[local]")
    done = run(olane, "run", "Where is order A17?", "--tools", "shop.py", cwd=tmp_path)
    check_the_answer(olane, done, tmp_path)


@pytest.mark.local_model
def test_the_readme_s_first_command_works_on_a_clean_clone(clone):
    command = re.search(r"```sh\n(.*)\n", (clone / "README.md").read_text(encoding="utf-8"))[1]
    command = command.replace("python3", shlex.quote(sys.executable))
    check_the_answer(clone / ".venv/bin/olane", run("sh", "-c", command, cwd=clone), clone)
