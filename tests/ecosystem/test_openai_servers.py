"""The ways in which servers of Chat Completions differ."""

import json
import re
import time
from dataclasses import dataclass
from email.utils import formatdate

import pytest
from fake_openai import calls, chunk, failure, part, says

from helpers import add
from olane import Answer, Conversation, ErrorCode, LaneFailedError, LaneNode, ModelError, tool
from olane.plugins.models._shared import pause_after
from olane.plugins.models.openai import OpenAIModel
from olane.records import Notice, Reply, ToolCall, ToolSpec, Usage

ADD = ("add", {"a": 1, "b": 2})
ARGUMENTS = '{"a":1,"b":2}'


@pytest.fixture
async def node(host, openai_api):
    return await host.start(LaneNode("o://maths", tools=[add], model="openai:m"))


@pytest.fixture
async def model(openai_api):
    model = OpenAIModel("m")
    yield model
    await model.close()


async def ask(model, *messages):
    tools = (ToolSpec("add", "Add.", '{"type": "object"}'),)
    conversation = Conversation("", tools, [Notice("Hello."), *messages])
    return await model.reply(conversation, lambda _: None)


def turns_of_the_assistant(request):
    return [each for each in request["messages"] if each["role"] == "assistant"]


async def test_what_a_server_sent_beside_a_call_goes_back_as_it_came(node, openai_api):
    signed = {"google": {"thought_signature": "c2lnbmVk"}}
    sent = {"id": "functions.add:0", "type": "function", "extra_content": signed}
    sent["function"] = {"name": "add", "arguments": ARGUMENTS}
    block = {"type": "reasoning.text", "index": 0}
    hidden = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    details = [block | {"text": "Add "}, block | {"text": "them."}, block | {"signature": "s"}]
    first = [chunk(reasoning_details=[each]) for each in (*details, hidden)]
    openai_api.script = [[*first, chunk("tool_calls", tool_calls=[sent])], says("3"), says("4")]
    await (await node.run("Add.")).follow_up("And one?")
    back = turns_of_the_assistant(openai_api.requests[2])[0]
    assert back["tool_calls"] == [sent]
    assert back["reasoning_details"] == [block | {"text": "Add them.", "signature": "s"}, hidden]


async def test_reasoning_goes_back_with_every_turn_even_if_empty(node, openai_api):
    openai_api.script = [
        [chunk(reasoning_content=""), *calls(ADD)],
        [chunk(reasoning_content="So 3."), *says("3")],
        says("4"),
    ]
    await (await node.run("Add.")).follow_up("And one?")
    back = turns_of_the_assistant(openai_api.requests[2])
    assert [each["reasoning_content"] for each in back] == ["", "So 3."]


async def test_content_may_be_a_list_of_parts(node, openai_api):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Easy."}]}
    words = {"type": "text", "text": "It is"}
    openai_api.script = [[chunk(content=[thought, words]), *says(" 3.")], says("4")]
    lane = await node.run("Add.")
    await lane.follow_up("And one?")
    assert lane.result == "It is 3."
    (back,) = turns_of_the_assistant(openai_api.requests[1])
    assert back["content"] == [thought, {"type": "text", "text": "It is 3."}]


async def test_whole_calls_with_neither_an_index_nor_an_id_are_told_apart(model, openai_api):
    openai_api.script = [[part(None, ARGUMENTS, "add", "")] * 2 + [chunk("stop")]]
    assert [call.arguments for call in (await ask(model)).calls] == [ARGUMENTS] * 2


def mistral(request):
    roles = " ".join(each["role"] for each in request["messages"])
    ids = [each["tool_call_id"] for each in request["messages"] if each["role"] == "tool"]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)
    if "stream_options" in request:
        error = {"type": "extra_forbidden", "loc": ["body", "stream_options"]}
        return {"status": 422, "body": {"object": "error", "message": {"detail": [error]}}}
    return "tool user" in roles and failure(400, "Unexpected role 'user' after role 'tool'")


def deepseek(request):
    words = "The `reasoning_content` in the thinking mode must be passed back to the API."
    lacks_it = any("reasoning_content" not in each for each in turns_of_the_assistant(request))
    return lacks_it and failure(400, words)


def gemini(request):
    words = "Function call is missing a thought_signature in functionCall parts."
    first = turns_of_the_assistant(request)[0]["tool_calls"][0]
    return "extra_content" not in first and {"status": 400, "body": [failure(400, words)]}


def groq(request):
    words = "'messages.3' : for 'role:assistant' property 'reasoning' is unsupported"
    return any("reasoning" in each for each in request["messages"]) and failure(400, words)


@pytest.mark.parametrize("refusal", [mistral, deepseek, gemini, groq])
async def test_a_servers_own_rule_is_learnt_once_and_kept(model, openai_api, refusal):
    """The history is another model's, and ends as one does after a typed answer."""
    openai_api.script = lambda request: refusal(request) or says("Fine.")
    call = ToolCall("toolu_01A", "add", ARGUMENTS)
    history = [Reply("", (call,), model="anthropic:x"), (Answer(call, "3", False),), Notice("So?")]
    history += [Reply("3", native='{"reasoning": "Hm."}', model=model.name), Notice("Sure?")]
    assert (await ask(model, *history)).text == "Fine."
    refused = len(openai_api.requests) - 1
    assert (await ask(model, *history)).text == "Fine."
    assert (refused > 0, len(openai_api.requests)) == (True, refused + 2)


async def test_a_refusal_that_no_other_form_avoids_ends_the_tries(model, openai_api):
    openai_api.script = lambda _: failure(400, "Unexpected role 'user' after role 'tool'")
    for requests in (2, 4):  # and nothing is learnt from it
        with pytest.raises(ModelError, match="Unexpected role"):
            await ask(model)
        assert len(openai_api.requests) == requests


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("eos", "end"),
        ("STOP", "end"),
        ("model_length", "cut"),
        ("content_filter: PROHIBITED_CONTENT", "refused"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "invalid"),
        ("model_context_window_exceeded", "overflow"),
    ],
)
async def test_finish_reasons(model, openai_api, reason, stop):
    openai_api.script = [says("Four.", reason)]
    assert (await ask(model)).stop == stop


@pytest.mark.parametrize("status", [400, 200])
@pytest.mark.parametrize(
    "body",
    [
        [{"error": {"code": 400, "message": "THE CAUSE"}}],
        {"error": "THE CAUSE"},
        {"error": {"detail": [{"msg": "THE CAUSE", "loc": ["body"]}]}},
        {"error": {"message": "Provider error", "metadata": {"raw": '{"message": "THE CAUSE"}'}}},
        {"error": {"surprise": "THE CAUSE"}},
        "<html>THE CAUSE</html>",
    ],
)
async def test_a_servers_own_words_reach_the_user(model, openai_api, body, status):
    openai_api.script = [{"status": status, "body": body}]
    with pytest.raises(ModelError, match="THE CAUSE"):
        await ask(model)


async def test_a_403_is_not_blamed_on_the_key(model, openai_api):
    openai_api.script = [failure(403, "Country not supported")]
    with pytest.raises(ModelError, match=r"Country not supported\. .*req_17") as caught:
        await ask(model)
    assert "key" not in str(caught.value)
    assert (caught.value.code, caught.value.retry_after) == (ErrorCode.NOT_AUTHORIZED, None)


def test_every_form_of_retry_after_is_read():
    assert pause_after(429, {"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    date = formatdate(time.time() + 600, usegmt=True)
    assert 500 < pause_after(429, {"retry-after": date}) <= 600
    assert pause_after(429, {"retry-after": "soon"}) == 0


@pytest.mark.parametrize(
    "words",
    [
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "Please reduce the length of the messages or completion.",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "Your request exceeded model token limit: 262144",
        "Your input exceeds the context window of this model.",
        "the request exceeds the available context size, try increasing it",
        "prompt is too long: 213462 tokens > 200000 maximum",
    ],
)
async def test_an_overflow_is_known_however_it_is_worded(model, openai_api, words):
    openai_api.script = [failure(400, words), failure(429, words)]
    assert (await ask(model)).stop == "overflow"
    with pytest.raises(ModelError):
        await ask(model)


async def test_a_server_that_does_not_stream(model, openai_api):
    choice = {"message": {"content": "Whole."}, "finish_reason": "stop"}
    openai_api.script = [{"status": 200, "body": {"choices": [choice]}}]
    assert (await ask(model)).text == "Whole."


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        ({"prompt_tokens": 100, "prompt_cache_hit_tokens": 60}, Usage(100, 7, 60)),
        ({"prompt_tokens": 40, "cached_tokens": 60}, Usage(100, 7, 60)),
        ({"prompt_tokens": 70, "cached_tokens": 30, "total_tokens": 107}, Usage(100, 7, 30)),
        ({"prompt_tokens": 100, "total_tokens": 150}, Usage(100, 50)),
    ],
)
async def test_usage(model, openai_api, reported, usage):
    openai_api.script = [[chunk("stop"), {"usage": reported | {"completion_tokens": 7}}]]
    assert (await ask(model)).usage == usage


@dataclass
class Counting:
    """A server with a real count of tokens, one for each word, and Ollama's way with too many.

    It keeps the system text and the newest messages that fit. If even the last does not, it keeps
    half a window of tokens.
    """

    window: int = 10**6
    reads: int = 0
    is_ollama: bool = False
    leaves_out_cached: bool = False
    reports_usage: bool = True
    counts_the_system_text: bool = True
    trials: int = 0
    replies: int = 0
    was_cut: bool = False
    cached: tuple = ()

    def __call__(self, request):
        system, *messages = [json.dumps(each).split() for each in request["messages"]]
        fixed = system * self.counts_the_system_text + json.dumps(request.get("tools")).split()
        whole = len(messages)
        while len(messages) > 1 and len(fixed) + sum(map(len, messages)) > self.window:
            messages.pop(0)
        tokens = fixed + [word for each in messages for word in each]
        is_cut = len(messages) < whole or len(tokens) > self.window
        tokens = tokens[: self.window // 2 + 2] if len(tokens) > self.window else tokens
        pairs = enumerate(zip(tokens, self.cached, strict=False))
        same = next((at for at, (a, b) in pairs if a != b), min(len(tokens), len(self.cached)))
        self.cached = tokens
        count = len(tokens) - same * self.leaves_out_cached
        last = {"usage": {"prompt_tokens": count}} if self.reports_usage else {}
        last |= {"system_fingerprint": "fp_ollama"} if self.is_ollama else {}
        return [*self._reply(request, is_cut)[:-1], last]

    def _reply(self, request, is_cut):
        if request.get("max_tokens") == 1:
            self.trials += 1
            return says("Hm", "length")
        if "tools" not in request:
            return says("I have read some pages.")
        self.replies += 1
        self.was_cut = is_cut
        if self.replies > self.reads or is_cut:
            return says("A guess." if is_cut else "Done.")
        return calls(("read", {}))


@pytest.fixture
async def serve(host, openai_api):
    async def serve(server, intent="Read it all.", page_words=600):
        @tool(read_only=True)
        def read() -> str:
            return "word " * page_words

        openai_api.script = server
        if server.is_ollama:
            openai_api.loaded_models = [{"name": "m:latest", "context_length": server.window}]
        node = await host.start(LaneNode("o://reader", tools=[read], model="openai:m"))
        return await node.run(intent, max_cycles=200)

    return serve


SERVERS = [{"is_ollama": True}, {}, {"leaves_out_cached": True}]


@pytest.mark.parametrize("kind", SERVERS, ids=str)
@pytest.mark.parametrize("window", [4096, 5000])
async def test_an_intent_that_the_server_cuts_fails_the_lane(serve, kind, window):
    with pytest.raises(LaneFailedError, match=r"dropped part of the prompt.*OLLAMA_CONTEXT_LENGTH"):
        await serve(Counting(window, **kind), "word " * 6000)


@pytest.mark.parametrize("kind", SERVERS, ids=str)
@pytest.mark.parametrize("page_words", [150, 700, 5000])
async def test_a_lane_that_outgrows_a_silent_server_is_summarized(serve, kind, page_words):
    server = Counting(4096, reads=min(30, 10_000 // page_words), **kind)
    lane = await serve(server, page_words=page_words)
    assert (lane.result, server.was_cut) == ("Done.", False)
    assert server.is_ollama or "summarize" in [step.type for step in lane.sequence]


@pytest.mark.parametrize(
    ("kind", "most_trials"),
    [
        ({}, 4),
        ({"reports_usage": False}, 0),
        ({"is_ollama": True}, 0),
        ({"leaves_out_cached": True}, 16),
        ({"leaves_out_cached": True, "counts_the_system_text": False}, 16),
    ],
    ids=str,
)
async def test_a_server_that_reads_it_all_raises_no_alarm(serve, kind, most_trials):
    server = Counting(reads=30, **kind)
    lane = await serve(server)
    assert (lane.result, server.replies) == ("Done.", 31)
    assert server.trials <= most_trials


async def test_the_explanation_of_a_cut_is_not_sent_as_the_models_words(model, openai_api):
    openai_api.script = [says("Fine.")]
    await ask(model, Reply("It was cut.", stop="overflow", model=model.name), Notice("Again."))
    assert not turns_of_the_assistant(openai_api.requests[0])


async def test_ollama_tells_its_context_window(model, openai_api):
    openai_api.script = Counting(is_ollama=True)
    openai_api.loaded_models = [{"name": "m:latest", "context_length": 4096}]
    identity = model.identity()
    await ask(model)
    assert (model.context_tokens, model.identity()) == (4096, identity)
