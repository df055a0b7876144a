"""One turn: ask for a call or an answer, and ask again if the call leads nowhere."""

import json
import re
from collections.abc import Callable
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from olane import Conversation, Delta, ErrorCode, Model, ModelError, OlaneError, Price
from olane.plugins.models.local import _format, _prompt
from olane.plugins.models.local._engine import Engine
from olane.records import Notice, Reply, ToolCall, Usage

DEFAULT = "ibm-granite/granite-3.3-2b-instruct@707f574c62054322f6b5b04b6d075f0a8f05e0f0"

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?(/.+\.gguf)?")


class LocalModel(Model):
    """`source` is a GGUF file, a Hugging Face repo, or "" for the default model."""

    context_tokens = 8192
    output_tokens = 1024
    price = Price(input=0, output=0)

    def __init__(self, source: str = "") -> None:
        if not all(map(find_spec, ("gguf", "huggingface_hub", "xllamacpp"))):
            message = "The model 'local' needs the extra of that name: pip install \".[local]\""
            raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
        source = source and _resolve(source)
        self.name = f"local:{source}" if source else "local"
        self._source = source or DEFAULT
        self._engine = Engine(self._source, self.context_tokens)

    async def reply(self, conversation: Conversation, emit: Callable[[Delta], None]) -> Reply:
        tools = _prompt.offered(conversation)
        may_answer = not any(map(_prompt.is_final, tools))
        usage, strict = Usage(), True
        repeated: ToolCall | None = None
        while True:
            stream = _format.AnswerStream(emit)
            output = await self._engine.complete(
                _prompt.messages(conversation, repeated),
                _format.grammar(tools, may_answer=may_answer, strict=strict),
                self.output_tokens,
                stream.feed,
            )
            usage += output.usage
            if output.stop == "overflow" or (output.stop == "cut" and _format.began(output.text)):
                return Reply(stream.text, stop=output.stop, usage=usage)
            if may_answer and stream.text:
                return self._as_written(Reply(stream.text, usage=usage), output.text)
            stream.reset()
            call = _format.parse_call(output.text, tools, f"call_{len(conversation.messages)}")
            if call is None:
                # llama.cpp ignores a grammar that it cannot compile. One without schemas it can.
                if not strict:
                    raise ModelError(f"{self.name} wrote no call or answer: {output.text[:200]!r}")
                strict = False
            elif _is_repeat(call, conversation) and call.name != _prompt.FINAL:
                # It is stuck, and must finish. Left with other tools, it calls them at random.
                tools, repeated = list(filter(_prompt.is_final, tools)), call
            else:
                return self._as_written(Reply(calls=(call,), usage=usage), output.text)

    def _as_written(self, reply: Reply, written: str) -> Reply:
        native = json.dumps({"local": written, "of": _prompt.digest_of(reply)})
        return replace(reply, native=native, model=self.name)

    async def close(self) -> None:
        engine, self._engine = self._engine, Engine(self._source, self.context_tokens)
        await engine.close()


def _resolve(source: str) -> str:
    """A file's path is made absolute, so that a lane can resume from any folder."""
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.absolute())
    if _REPO.fullmatch(source) and not re.fullmatch(r"[^/]+/[^/]+\.gguf", source):
        return source
    message = f"No model file at {source}. Use local, local:/path/to/FILE.gguf or local:OWNER/REPO."
    raise OlaneError(message, ErrorCode.NOT_FOUND)


def _is_repeat(call: ToolCall, conversation: Conversation) -> bool:
    """Whether the same call was made since the user last spoke."""
    turns = takewhile(lambda each: not isinstance(each, Notice), reversed(conversation.messages))
    made = (each for turn in turns if isinstance(turn, Reply) for each in turn.calls)
    return any((each.name, each.arguments) == (call.name, call.arguments) for each in made)
