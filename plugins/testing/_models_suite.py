"""The tests that every model must pass."""

import asyncio
import json
import struct
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeAlias

import pytest
import pytest_asyncio
from attrs import evolve
from msgspec.structs import replace

from olane import (
    Answer,
    Conversation,
    Delta,
    File,
    Host,
    Lane,
    LaneNode,
    LaneStatus,
    Middleware,
    Model,
    ModelError,
    ModelRequest,
    OlaneError,
    tool,
)
from olane.records import Attachment, Notice, Reply, ToolCall, ToolSpec
from olane.testing._models import Turn

MakeModel: TypeAlias = Callable[[Sequence[Turn]], Model]

_CAPITAL = "What is the capital of France? Answer in one short sentence."
_PARIS = "The capital of France is Paris."
_PRICE = "What is the price of a teapot? Use the tool get_price."
_PRICING: Sequence[Turn] = [[("get_price", {"item": "teapot"})], "A teapot costs 47 euros."]
_CARD = "4111 1111 1111 1111"
# What Claude, Chat Completions, Responses and some model yet to come keep of a reply.
_FOREIGN_NATIVES = {
    "blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "tool_use"}],
    "fields": {"reasoning_content": "Hm.", "role": "another model's"},
    "items": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "x", "summary": []}],
    "text": "opaque",
}
_SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
_SPEC = ToolSpec("get_price", "Get the price of an item.", json.dumps(_SCHEMA))


def _asking(text: str, *tools: ToolSpec) -> Conversation:
    return Conversation("Be brief.", tools, [Notice(text)])


def _red_square() -> File:
    def chunk(content: bytes) -> bytes:
        length = struct.pack(">I", len(content) - 4)
        return length + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0))
    rows = chunk(b"IDAT" + zlib.compress((b"\0" + b"\xff\0\0" * 64) * 64))
    return File(b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND"), "square.png")


def _takes(model: Model, file: File) -> bool:
    try:
        model.check_file(file.attachment)
    except ModelError as error:
        assert error.message, "check_file must say what the model takes"  # noqa: PT017
        return False
    return True


async def _reply(model: Model, conversation: Conversation) -> Reply:
    """One turn, with the checks that hold for all."""
    pieces: list[str] = []
    arguments: list[Delta] = []
    threads, before = {threading.get_ident()}, list(conversation.messages)

    def emit(delta: Delta) -> None:
        threads.add(threading.get_ident())
        pieces[:] = [] if delta.reset else [*pieces, delta.text]
        arguments[:] = [] if delta.reset else [*arguments, delta]

    reply = await model.reply(conversation, emit)
    assert reply.stop == "end"
    assert "".join(pieces) == reply.text, "the deltas must add up to the text"
    if len(reply.calls) == 1 and (streamed := "".join(each.arguments for each in arguments)):
        assert json.loads(streamed) == json.loads(reply.calls[0].arguments)
        assert {each.tool for each in arguments if each.arguments} == {reply.calls[0].name}
    assert len(threads) == 1, "emit must be called on the event loop's thread"
    assert conversation.messages == before, "only the lane adds messages"
    assert len({call.id for call in reply.calls}) == len(reply.calls)
    usage = reply.usage
    assert 0 <= usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens
    json.loads(reply.native or "null")
    return reply


async def _until_it_has_replied(lane: Lane[Any]) -> None:
    """A model that works in batches leaves its lane waiting."""
    while any(wait.kind == "reply" for wait in (await lane.wait()).waiting_on):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def _redacted(conversation: Conversation) -> Conversation:
    def redact(message: Any) -> Any:
        if isinstance(message, Notice):
            return replace(message, text=message.text.replace(_CARD, "[card]"))
        return message

    return evolve(conversation, messages=list(map(redact, conversation.messages)))


class _RedactingModel(Model):
    name = "redacting"

    def __init__(self, inner: Model) -> None:
        self._inner = inner
        self.context_tokens = inner.context_tokens

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        return await self._inner.reply(_redacted(conversation), emit)


class _RedactingMiddleware(Middleware):
    name = "redacting"

    async def model(self, request: ModelRequest, proceed: Any) -> Reply:
        reply: Reply = await proceed(evolve(request, conversation=_redacted(request.conversation)))
        return reply


class ModelConformance:
    """Subclass it, with a fixture `make_model` that gives a function from turns to a model.

    The turns are those that a good model would take, in `ScriptedModel`'s form, and the last one
    stands for all later ones. A real model ignores them; a stand-in for an API plays them.
    """

    pytestmark = pytest.mark.asyncio

    @pytest_asyncio.fixture
    async def model_for(self, make_model: MakeModel) -> AsyncIterator[MakeModel]:
        async with AsyncExitStack() as stack:

            def model_for(turns: Sequence[Turn]) -> Model:
                model = make_model(turns)
                stack.push_async_callback(model.close)
                return model

            yield model_for

    async def test_it_streams_an_answer_and_works_again_after_close(
        self, model_for: MakeModel
    ) -> None:
        model = model_for([_PARIS])
        assert model.name
        assert model.context_tokens > 0
        for _ in range(2):
            reply = await _reply(model, _asking(_CAPITAL))
            assert "Paris" in reply.text
            assert not reply.calls
            await model.close()

    async def test_it_calls_a_tool_and_reads_the_answer(self, model_for: MakeModel) -> None:
        model, conversation = model_for(_PRICING), _asking(_PRICE, _SPEC)
        reply = await _reply(model, conversation)
        (call,) = reply.calls
        assert call.name == "get_price"
        assert "teapot" in json.loads(call.arguments)["item"].lower()
        conversation.messages += [reply, (Answer(call, "47 euros", False),)]
        assert "47" in (await _reply(model, conversation)).text

    async def test_it_takes_up_what_another_model_left(self, model_for: MakeModel) -> None:
        """Odd and repeated ids, arguments cut short, an error, an empty turn, a lone surrogate."""
        cut = ToolCall("call:1/é", "get_price", '{"item": "tea')
        whole = ToolCall("call:1/é", "get_price", '{"item": "teapot"}')
        conversation = _asking(_PRICE, _SPEC)
        conversation.messages += [
            *(Reply(" ", (cut,), "cut"), (Answer(cut, "The call was cut off.", True),)),
            *(Reply("", (whole,)), (Answer(whole, "47 euros \ud83d", False),)),
            *(Reply(""), Notice("So what does a teapot cost?")),
        ]
        reply = await _reply(model_for(_PRICING[1:]), conversation)
        # A small model may look the price up again, which is as good a way to go on.
        assert "47" in reply.text or [call.name for call in reply.calls] == ["get_price"]

    @pytest.mark.parametrize("native", _FOREIGN_NATIVES.values(), ids=list(_FOREIGN_NATIVES))
    async def test_it_ignores_the_native_form_of_another_models_reply(
        self, model_for: MakeModel, native: Any
    ) -> None:
        call = ToolCall("functions.get_price:0|" + "x" * 80, "get_price", '{"item": "teapot"}')
        theirs = Reply("", (call,), native=json.dumps(native), model="another:model")
        conversation = _asking(_PRICE, _SPEC)
        conversation.messages += [theirs, (Answer(call, "47 euros", False),)]
        assert "47" in (await _reply(model_for(_PRICING), conversation)).text

    async def test_it_goes_on_where_another_model_paused(self, model_for: MakeModel) -> None:
        conversation = _asking(_CAPITAL)
        conversation.messages.append(Reply("Let me see.", stop="paused", model="another:model"))
        assert "Paris" in (await _reply(model_for([_PARIS]), conversation)).text

    async def test_two_instances_take_turns_on_one_conversation(self, model_for: MakeModel) -> None:
        first = model_for([*_PRICING, _PARIS])
        second = model_for([*_PRICING, _PARIS])
        conversation = _asking(_PRICE, _SPEC)
        reply = await _reply(first, conversation)
        conversation.messages += [reply, (Answer(reply.calls[0], "47 euros", False),)]
        kept_by_first = dict(conversation.cache)
        reply = await _reply(second, conversation)
        assert "47" in reply.text
        for key, kept in kept_by_first.items():
            assert conversation.cache[key] is kept, "key the cache by the instance"
        assert not kept_by_first or len(conversation.cache) > len(kept_by_first), (
            "key the cache by the instance"
        )
        conversation.messages += [reply, Notice(_CAPITAL)]
        reply = await _reply(first, conversation)
        assert "47" not in reply.text, "it must see the turns that it did not take"

    @pytest.mark.parametrize("wrapper", ["model", "middleware"])
    async def test_it_works_inside_a_wrapper_that_changes_the_conversation(
        self, model_for: MakeModel, wrapper: str
    ) -> None:
        asked = []

        def get_price(item: str) -> str:
            """Get the price of an item."""
            asked.append(item)
            return "47 euros"

        model = model_for(_PRICING)
        if wrapper == "model":
            node = LaneNode("o://shop", tools=[get_price], model=_RedactingModel(model))
        else:
            layers = [_RedactingMiddleware()]
            node = LaneNode("o://shop", tools=[get_price], model=model, middleware=layers)
        async with Host(store="memory:") as host:
            lane = await (await host.start(node)).run(f"My card is {_CARD}. {_PRICE}")
            await _until_it_has_replied(lane)
        assert "47" in lane.result
        assert _CARD not in lane.result
        assert len(asked) == 1

    async def test_it_reads_the_messages_that_a_wrapper_put_in_place(
        self, model_for: MakeModel
    ) -> None:
        model = model_for(_PRICING)
        conversation = _asking(_PRICE, _SPEC)
        reply = await _reply(model, conversation)
        answers = (Answer(reply.calls[0], "47 euros", False),)
        conversation.messages = [*conversation.messages, reply, answers]
        assert "47" in (await _reply(model, conversation)).text

    @pytest.mark.parametrize("tools", [(), (_SPEC,)], ids=["no tools", "other tools"])
    async def test_it_takes_up_a_history_that_it_was_given(
        self, model_for: MakeModel, tools: tuple[ToolSpec, ...]
    ) -> None:
        """The assistant speaks first and calls an unlisted tool, and the user speaks twice."""
        call = ToolCall("given_0", "look_up", '{"country": "France"}')
        messages: list[Any] = [Reply("How can I help?"), Notice("Tell me about France.")]
        messages += [Reply("", (call,)), (Answer(call, "Its capital is Paris.", False),)]
        messages += [Notice(""), Notice("Thank you."), Notice(_CAPITAL)]
        reply = await _reply(model_for([_PARIS]), Conversation("Be brief.", tools, messages))
        assert "Paris" in reply.text or (tools and reply.calls)

    async def test_it_reads_a_text_file(self, model_for: MakeModel) -> None:
        prices = File(b"A teapot costs 47 euros.", "prices.txt")
        async with Host(model=model_for(_PRICING[1:]), store="memory:") as host:
            shop = await host.start(LaneNode("o://shop"))
            lane = await shop.run("What does a teapot cost?", files=[prices])
            await _until_it_has_replied(lane)
        assert "47" in lane.result

    async def test_it_sees_an_image_or_refuses_it_before_anything_runs(
        self, model_for: MakeModel
    ) -> None:
        model = model_for(["It is red."])
        square = _red_square()
        async with Host(model=model, store="memory:") as host:
            node = await host.start(LaneNode("o://painter"))
            if _takes(model, square):
                lane = await node.run("What colour is this?", files=[square])
                await _until_it_has_replied(lane)
                assert "red" in lane.result.lower()
            else:
                with pytest.raises(OlaneError, match=r"cannot take the file 'square\.png'"):
                    await node.run("What colour is this?", files=[square])

    async def test_it_sees_an_image_without_words_and_one_from_a_tool(
        self, model_for: MakeModel
    ) -> None:
        model = model_for(["It is red."])
        square = _red_square()
        if not _takes(model, square):
            pytest.skip("It takes no images.")

        async def read_file(attachment: Attachment) -> File:
            assert attachment == square.attachment
            return square

        files = (square.attachment,)
        call = ToolCall("call_0", "get_price", '{"item": "square"}')
        messages: list[Any] = [Notice("", files), Reply("", (call,))]
        messages += [(Answer(call, "47 euros", False, files),), Notice("What colour is it?")]
        conversation = Conversation("Be brief.", (_SPEC,), messages, read_file=read_file)
        assert "red" in (await _reply(model, conversation)).text.lower()

    async def test_it_serves_several_lanes_and_outlives_a_cancelled_one(
        self, model_for: MakeModel
    ) -> None:
        model, began = model_for([_PARIS]), asyncio.Event()
        doomed = asyncio.create_task(model.reply(_asking(_CAPITAL), lambda _: began.set()))
        doomed.add_done_callback(lambda _: began.set())
        others = asyncio.gather(*(_reply(model, _asking(_CAPITAL)) for _ in range(2)))
        await began.wait()
        doomed.cancel()
        with suppress(asyncio.CancelledError):
            await doomed
        assert all("Paris" in reply.text for reply in await others)

    async def test_a_lane_goes_on_from_its_journal(
        self, model_for: MakeModel, tmp_path: Any
    ) -> None:
        """The second host has nothing but the records: no cache, and `native` as it was stored."""
        asked = []

        @tool(requires_approval=True)
        def get_price(item: str) -> str:
            """Get the price of an item."""
            asked.append(item)
            return "47 euros"

        model, store = model_for(_PRICING), f"sqlite:///{tmp_path / 'lanes.db'}"
        async with Host(model=model, store=store) as host:
            shop = await host.start(LaneNode("o://shop", tools=[get_price]))
            lane = await shop.run(_PRICE)
            await _until_it_has_replied(lane)
            assert lane.status is LaneStatus.WAITING
        async with Host(model=model, store=store, adopt=False) as host:
            await host.start(LaneNode("o://shop", tools=[get_price]))
            await (await host.lanes.load(lane.id)).approve()
            lane = await host.lanes.resume(lane.id)
            await _until_it_has_replied(lane)
        assert "47" in lane.result
        assert len(asked) == 1
