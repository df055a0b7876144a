"""The manual's examples run, its links lead somewhere, and it covers every hook."""

import ast
import asyncio
import inspect
import re
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

import pytest

import olane
from olane._engine.options import LaneOptions
from olane._host import hooks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HOOKS = [name for name in vars(hooks) if name.startswith("olane_")]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, found.start(1)) + found[1]


async def run_page(page, monkeypatch):
    module = module_from_spec(spec_from_loader("example", SourceFileLoader("example", str(page))))
    monkeypatch.setitem(sys.modules, "example", module)
    for block in blocks(page):
        code = compile(block, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if "asyncio.run(" in block:
            await asyncio.to_thread(exec, code, vars(module))
        elif inspect.iscoroutine(outcome := eval(code, vars(module))):
            await outcome
    return module


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name
)
async def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        await run_page(page, monkeypatch)
    except (ImportError, olane.OlaneError) as error:
        missing = isinstance(error, ImportError) and not (error.name or "").startswith("olane.")
        if not (missing or 'pip install ".[' in str(error)):
            raise
        pytest.skip(f"It needs an extra: {error}")


async def test_the_client_on_the_protocol_page_calls_a_node(monkeypatch):
    from helpers import add
    from olane.plugins.transports.zeromq.leader import Leader

    client = await run_page(ROOT / "docs" / "protocol.md", monkeypatch)
    async with Leader(), olane.Host(transport="ipc", store="memory:") as host:
        await host.start(olane.Node("o://maths", tools=[add]))
        assert await asyncio.to_thread(client.use, "o://maths", "add", {"a": 1, "b": 2}) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_the_readme_lists_every_page(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("hook", HOOKS)
def test_every_hook_has_an_example_and_a_test(hook):
    assert f"def {hook}(" in "".join(blocks(ROOT / "docs" / "plugins.md"))
    assert f"def {hook}(" in (ROOT / "tests" / "test_plugins.py").read_text(encoding="utf-8")


def test_every_public_name_and_lane_option_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = [*olane.__all__, *LaneOptions.__annotations__]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []
