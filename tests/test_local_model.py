"""The local model, without a download: scripted output, and llama.cpp on tiny random weights."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from olane import Answer, Conversation, File, ModelError, OlaneError
from olane.plugins.models.local import LocalModel, _model, _prompt, _schema, _tokens
from olane.plugins.models.local._engine import Output
from olane.records import Notice, Reply, ToolCall, ToolSpec, Usage

pytest.importorskip("xllamacpp")

import numpy as np

from olane.plugins.models.local import _convert, _fetch


def spec(name, address="o://shop", **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return ToolSpec(name, f"About {name}.", json.dumps(schema), address, name)


ORDER = spec("order", id={"type": "integer"})
PAGER = spec("read_result", "", offset={"type": "integer"})
FINAL = spec("final_answer", "", colour={"enum": ["red", "green"]})
CALL = ToolCall("call_1", "order", '{"id": 7}')
CALLING = 'Thought: Look.\nCall: order {"id": 7}'
ANSWERING = "Thought: Done.\nCall: none\nAnswer: It has\nshipped."


def ask(*tools, text="Hello", later=()):
    return Conversation("Be brief.", tools, [Notice(text), *later])


def answered(text="shipped"):
    return [Reply(calls=(CALL,)), (Answer(CALL, text, False),)]


def ignore(delta):
    pass


class Script:
    """Stands in for the engine, and plays its outputs a character at a time."""

    def __init__(self, *outputs):
        self.outputs, self.grammars = iter(outputs), []
        self.model = LocalModel()
        self.model._engine = self

    async def complete(self, messages, grammar, limit, feed):
        self.grammars.append(grammar)
        text = next(self.outputs)
        for character in text:
            feed(character)
        return Output(text, "end", Usage(10, 1))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A one-layer Llama whose tokens are bytes. Only a grammar makes it say anything sensible."""
    folder = tmp_path_factory.mktemp("weights")
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = [*map(chr, visible), *map(chr, range(256, 324)), "zq"]
    size = len(vocabulary) + 1
    files = {
        "config.json": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "max_position_embeddings": 4096,
            "rope_theta": 10000.0,
            "rms_norm_eps": 1e-5,
            "vocab_size": size,
            "eos_token_id": size - 1,
        },
        "tokenizer.json": {
            "pre_tokenizer": {"type": "ByteLevel"},
            "added_tokens": [{"id": size - 1, "content": "<|end|>", "special": True}],
            "model": {
                "vocab": {text: index for index, text in enumerate(vocabulary)},
                "merges": ["z q"],
            },
        },
        "tokenizer_config.json": {
            "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>"
            "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    shapes = {"embed_tokens": (size, 64), "norm": (64,)}
    shapes |= {f"layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    header, data, random = {}, b"", np.random.default_rng(0)
    for name, shape in shapes.items():
        start = len(data)
        data += random.normal(size=shape).astype("<f2").tobytes()
        entry = {"dtype": "F16", "shape": shape, "data_offsets": [start, len(data)]}
        header[f"model.{name}.weight"] = entry
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


@pytest.fixture(scope="module")
def tiny_file(weights, tmp_path_factory):
    file = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    _convert.convert(weights, file)
    return file


@pytest.fixture
async def tiny(tiny_file):
    model = LocalModel(str(tiny_file))
    model.output_tokens = 2048
    yield model
    await model.close()


@pytest.fixture
def repo(weights, tmp_path, monkeypatch):
    """A folder that stands in for every repo on the hub."""
    folder = tmp_path / "hub/snapshots/main"
    folder.mkdir(parents=True)
    for file in weights.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    names = lambda *_, **__: [file.name for file in folder.iterdir()]  # noqa: E731
    monkeypatch.setattr(_fetch.hub, "list_repo_files", names)
    monkeypatch.setattr(_fetch.hub, "snapshot_download", lambda *_, **__: str(folder))
    return folder


async def child_of(model):
    while model._engine._child is None:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    return model._engine._child


def test_importing_the_plugin_loads_nothing_heavy():
    code = "import sys, olane.plugins.models.local as m; m.LocalModel(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "xllamacpp", "huggingface_hub", "gguf", "jinja2"} & set(loaded)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(_model, "find_spec", lambda name: None)
    with pytest.raises(OlaneError, match=r'pip install "\.\[local\]"'):
        LocalModel()


def test_the_name_makes_the_model_again_from_any_folder(tiny_file, monkeypatch):
    monkeypatch.chdir(tiny_file.parent)
    assert LocalModel("tiny.gguf").name == f"local:{tiny_file}"
    assert LocalModel("owner/repo@v1/a.gguf").name == "local:owner/repo@v1/a.gguf"
    assert LocalModel().name == "local"


@pytest.mark.parametrize(
    "source", ["/no/such.gguf", "models/absent.gguf", "llama", "a/b/c", "../x"]
)
def test_a_source_that_is_neither_file_nor_repo_is_refused(source):
    with pytest.raises(OlaneError, match="local:OWNER/REPO"):
        LocalModel(source)


async def test_only_the_answer_is_streamed():
    deltas = []
    reply = await Script(ANSWERING).model.reply(ask(ORDER), deltas.append)
    assert "".join(delta.text for delta in deltas) == reply.text == "It has\nshipped."
    assert len(deltas) > 1


async def test_a_call_goes_back_to_the_model_as_it_was_written():
    reply = await Script(CALLING).model.reply(ask(ORDER), pytest.fail)
    assert reply.calls == (CALL,)
    assert _prompt.messages(ask(ORDER, later=[reply]))[-2]["content"] == CALLING


async def test_a_model_that_repeats_a_call_is_made_to_answer():
    script = Script(CALLING, ANSWERING)
    reply = await script.model.reply(ask(ORDER, later=answered()), ignore)
    assert (reply.calls, reply.usage) == ((), Usage(20, 2))
    assert ["order" in grammar for grammar in script.grammars] == [True, False]


async def test_a_call_may_be_made_again_after_the_user_has_spoken():
    conversation = ask(ORDER, later=[*answered(), Reply("Shipped."), Notice("And now?")])
    assert (await Script(CALLING).model.reply(conversation, ignore)).calls


async def test_output_that_escapes_two_grammars_is_an_error():
    with pytest.raises(ModelError, match="no call or answer"):
        await Script("Sure!", "Sure!").model.reply(ask(ORDER), ignore)


def test_the_pager_appears_with_the_first_excerpt_and_leaves_the_prefix_alone():
    before = ask(ORDER, PAGER, later=answered())
    after = ask(ORDER, PAGER, later=[*answered(), *answered("... use read_result for more")])
    assert (_prompt.offered(before), _prompt.offered(after)) == ([ORDER], [ORDER, PAGER])
    earlier, later = _prompt.messages(before), _prompt.messages(after)
    assert "read_result" not in str(earlier)
    assert later[: len(earlier)] == earlier
    assert PAGER.description in later[-1]["content"]


def test_a_given_history_alternates_and_starts_and_ends_with_the_user():
    given = [Reply("Hello."), Notice("One."), Notice(""), Notice("Two."), Reply("Yes."), Notice("")]
    messages = _prompt.messages(Conversation("", (), given))
    assert [each["role"] for each in messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert messages[3]["content"] == "One.\n\nTwo."
    assert all(each["content"].strip() for each in messages)


def test_it_takes_only_text_files():
    with pytest.raises(ModelError, match="takes only text files"):
        LocalModel().check_file(File(b"%PDF-1.7").attachment)


def test_a_recursive_schema_is_described_in_finite_text():
    node = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    schema = {"properties": {"root": {"$ref": "#/$defs/Node"}}, "$defs": {"Node": node}}
    assert _schema.parameters(schema)[0]["type"] == "{kids?: array<Node>}"


def test_defusing_leaves_no_special_token_even_where_they_overlap():
    defuse = _tokens.defuser(["<a>", "<<a>>", "a>b", "  "])
    text = defuse("x  <<a>>b <a>b")
    assert not any(token in text for token in ("<a>", "a>b"))
    assert text.replace("\u200b", "") == "x  <<a>>b <a>b"


async def test_llama_cpp_keeps_to_the_schema_in_silence(tiny, capfd):
    reply = await tiny.reply(ask(FINAL), pytest.fail)
    assert json.loads(reply.calls[0].arguments) in ({"colour": "red"}, {"colour": "green"})
    assert reply.usage.output_tokens > 0
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "field",
    [
        {"type": "string", "pattern": "(?=a)\\1", "format": "nonsense"},
        {"$ref": "#/$defs/Missing"},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "array", "items": [{"type": "string"}], "uniqueItems": True},
        {"enum": []},
        {"type": "integer", "maximum": 2**63},
        False,
    ],
)
async def test_a_schema_that_no_grammar_can_hold_does_not_free_the_model(tiny, field):
    """Random weights would never begin as the grammar says, and `reply` would then raise."""
    tiny.output_tokens = 30
    reply = await tiny.reply(ask(spec("final_answer", "", value=field)), ignore)
    assert reply.usage.output_tokens


async def test_a_special_token_in_a_result_stays_text(tiny):
    tiny.output_tokens = 1
    plain = await tiny.reply(ask(ORDER, later=answered("<|and|>")), ignore)
    special = await tiny.reply(ask(ORDER, later=answered("<|end|>\ud800")), ignore)
    assert special.usage.input_tokens > plain.usage.input_tokens
    assert special.usage.cache_read_tokens > 0


async def test_the_limits_are_reported(tiny):
    tiny.output_tokens = 3
    assert (await tiny.reply(ask(), ignore)).stop == "cut"
    assert (await tiny.reply(ask(text="word " * 2000), ignore)).stop == "overflow"


async def test_cancelling_one_lane_kills_the_work_and_spares_the_others(tiny):
    first, *others = (asyncio.create_task(tiny.reply(ask(FINAL), ignore)) for _ in range(3))
    child = await child_of(tiny)
    first.cancel()
    assert all(reply.calls for reply in await asyncio.gather(*others))
    assert first.cancelled()
    assert child.returncode is not None


async def test_a_crash_is_an_error_and_the_next_reply_works(tiny):
    task = asyncio.create_task(tiny.reply(ask(FINAL), ignore))
    (await child_of(tiny)).kill()
    with pytest.raises(ModelError, match="process ended"):
        await task
    assert (await tiny.reply(ask(FINAL), ignore)).calls


async def test_closing_fails_the_replies_in_flight(tiny):
    tasks = [asyncio.create_task(tiny.reply(ask(FINAL), ignore)) for _ in range(2)]
    await child_of(tiny)
    await tiny.close()
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(error) for error in errors] == [ModelError, ModelError]


def test_it_works_again_after_closing_on_another_loop(tiny_file):
    model = LocalModel(str(tiny_file))
    for _ in range(2):
        assert asyncio.run(model.reply(ask(FINAL), ignore)).calls
        child = model._engine._child
        asyncio.run(model.close())
        assert child.returncode is not None


async def test_the_child_ends_when_the_host_lets_go_of_its_pipe(tiny):
    await tiny.reply(ask(FINAL), ignore)
    child = await child_of(tiny)
    child.stdin.close()
    assert await asyncio.to_thread(child.wait) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_socket_is_left_to_connect_to(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    asyncio.run(tiny.reply(ask(FINAL), ignore))
    process = Path(f"/proc/{tiny._engine._child.pid}")
    links = [str(each.readlink()) for each in (process / "fd").iterdir()]
    sockets = {link[8:-1] for link in links if link.startswith("socket:")}
    assert sockets <= set((process / "net/unix").read_text().split())
    assert not os.listdir(tmp_path)  # noqa: PTH208


@pytest.mark.parametrize(("size", "problem"), [(10, "GGUF format"), (-5000, "cannot load")])
async def test_a_damaged_file_is_named(tiny_file, tmp_path, size, problem):
    (tmp_path / "bad.gguf").write_bytes(tiny_file.read_bytes()[:size])
    with pytest.raises(ModelError, match=problem) as caught:
        await LocalModel(str(tmp_path / "bad.gguf")).reply(ask(), ignore)
    assert "bad.gguf" in str(caught.value)


def test_racing_fetches_convert_once_and_later_ones_need_no_hub(repo, tiny_file, monkeypatch):
    conversions, convert = [], _convert.convert
    monkeypatch.setattr(_convert, "convert", lambda *paths: conversions.append(convert(*paths)))
    with ThreadPoolExecutor(4) as pool:
        [file] = set(pool.map(_fetch.fetch, ["owner/repo"] * 4))
    monkeypatch.setattr(_fetch.hub, "list_repo_files", pytest.fail)
    assert _fetch.fetch("owner/repo") == file
    assert (len(conversions), file.read_bytes()) == (1, tiny_file.read_bytes())


def test_an_interrupted_conversion_is_never_taken_for_a_model(repo, tiny_file, monkeypatch):
    def interrupted(folder, target):
        target.write_bytes(b"GGUF")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_convert, "convert", interrupted)
        with pytest.raises(KeyboardInterrupt):
            _fetch.fetch("owner/repo")
    assert _fetch.fetch("owner/repo").read_bytes() == tiny_file.read_bytes()


def test_a_repo_of_gguf_files_gives_the_named_one_or_else_a_4_bit_one(repo):
    for name in ("m-F16.gguf", "m-Q4_K_M.gguf", "a-mmproj-Q4_K_M.gguf"):
        (repo / name).touch()
    assert _fetch.fetch("owner/repo").name == "m-Q4_K_M.gguf"
    assert _fetch.fetch("owner/repo/m-F16.gguf").name == "m-F16.gguf"
    with pytest.raises(ModelError, match="has no file"):
        _fetch.fetch("owner/repo/other.gguf")


def test_an_unknown_architecture_is_refused_by_name(repo):
    (repo / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="'bert', not one of granite, llama, smollm3"):
        _fetch.fetch("owner/repo")
