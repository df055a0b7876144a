"""llama.cpp, through xllamacpp. Only the child process imports this."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import xllamacpp

from olane import ErrorCode, ModelError
from olane.plugins.models.local._tokens import BREAK, defuser, special_tokens
from olane.records import Stop

_SETTINGS = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "temperature": 0,
    "chat_template_kwargs": {"enable_thinking": False},
}


class Llama:
    def __init__(self, file: str, context_tokens: int) -> None:
        self._defuse = defuser(special_tokens(Path(file)))
        self._server = _load(file, context_tokens)

    def complete(
        self, request: dict[str, Any], on_text: Callable[[str], None]
    ) -> tuple[Stop, tuple[int, ...]]:
        """Why it stopped, and the counts of input, output and cached tokens."""
        last: dict[str, Any] = {}

        def on_chunk(chunk: dict[str, Any]) -> None:
            last.update(chunk)
            for choice in chunk.get("choices", ()):
                last.update(choice)
                if text := choice["delta"].get("content"):
                    on_text(text.replace(BREAK, ""))  # It may have copied a defused token.

        for message in request["messages"]:
            message["content"] = self._defuse(message["content"])
        self._server.handle_chat_completions(request | _SETTINGS, on_chunk)
        if error := last.get("error"):
            if error["type"] == "exceed_context_size_error":
                return "overflow", ()
            raise ModelError(f"llama.cpp gave no reply: {error['message']}")
        usage = last["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = usage["prompt_tokens"], usage["completion_tokens"], cached
        return "cut" if last["finish_reason"] == "length" else "end", counts


def _load(file: str, context_tokens: int) -> Any:
    params = xllamacpp.CommonParams()
    params.model.path = file
    params.n_ctx = context_tokens
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _threads()
    params.cache_ram_mib = 1024  # For the KV caches of the lanes that wait their turn.
    params.reasoning_format = xllamacpp.common_reasoning_format.COMMON_REASONING_FORMAT_NONE
    params.force_pure_content_parser = True
    params.warmup = params.ui = False
    params.verbosity = 1
    # The server insists on listening, though we call it directly. It gets a Unix socket in an
    # owner-only folder, which is then deleted. A relative path always fits a socket's address.
    params.hostnames = ["llama.sock"]
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            return xllamacpp.Server(params)
        except RuntimeError:
            time.sleep(0.1)  # Another thread writes the log, and offers no flush.
            log.seek(0)
            reason = log.readline().decode(errors="replace").strip()
            message = f"llama.cpp cannot load {file}: {reason}"
            raise ModelError(message, ErrorCode.NOT_CONFIGURED) from None


def _threads() -> int:
    """About one a physical core: on a larger machine, half the CPUs tend to be hyperthreads."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cpus, 4), cpus // 2)
