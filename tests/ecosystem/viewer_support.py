"""A shop for the viewer's tests, and a way to open Chromium."""

import shutil
from contextlib import asynccontextmanager

from olane import Call, LaneNode, tool
from olane.testing import ScriptedModel

MARKUP = '"\'><img src=x onerror="window.ran=1"></pre></title></script>{{7*7}}'


class Shop(LaneNode):
    def __init__(self, **options):
        super().__init__("o://shop", **options)
        self.refunded = []

    @tool(requires_approval=True)
    async def refund(self, order: str) -> str:
        self.refunded.append(order)
        return f"refunded {order}"

    @tool(read_only=True)
    async def echo(self, text: str, times: int = 1) -> str:
        return text * times

    @tool(read_only=True)
    async def fail(self, text: str) -> None:
        raise ValueError(text)

    @tool(read_only=True)
    async def confirm(self, question: str, call: Call) -> str:
        return await call.ask(question)

    @tool(idempotent=True)
    async def delegate(self, intent: str, turns: list, call: Call) -> str:
        return (await call.spawn(intent, model=ScriptedModel(turns))).result


@asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need chromium on PATH."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            await browser.close()
