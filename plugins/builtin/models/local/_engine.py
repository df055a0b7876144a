"""The child process that runs llama.cpp, seen from the host.

xllamacpp holds the GIL while it loads a model, writes to stderr, and cannot be interrupted while
it reads a prompt. In a child none of that reaches the host, and cancelling is a kill.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from attrs import frozen

from olane import ErrorCode, ModelError
from olane.records import Stop, Usage


@frozen
class Output:
    text: str
    stop: Stop
    usage: Usage


class Engine:
    """Serves requests one at a time, from any event loop. The child starts when it is needed."""

    def __init__(self, source: str, context_tokens: int) -> None:
        self._arguments = (source, str(context_tokens))
        self._queue = ThreadPoolExecutor(1, "olane-local")
        self._closed = False
        self._child: subprocess.Popen[bytes] | None = None
        self._serving: threading.Event | None = None
        self._lock = threading.Lock()

    async def complete(
        self, messages: list[dict[str, str]], grammar: str, limit: int, feed: Callable[[str], None]
    ) -> Output:
        loop = asyncio.get_running_loop()
        request = {"messages": messages, "grammar": grammar, "max_tokens": limit}
        cancelled = threading.Event()

        def deliver(piece: str) -> None:
            if not cancelled.is_set():
                feed(piece)

        def on_text(piece: str) -> None:
            with suppress(RuntimeError):  # A cancelled caller's loop may have closed.
                loop.call_soon_threadsafe(deliver, piece)

        try:
            return await loop.run_in_executor(self._queue, self._serve, request, on_text, cancelled)
        except asyncio.CancelledError:
            with self._lock:
                cancelled.set()
                if self._serving is cancelled and self._child:
                    self._child.kill()
            raise

    async def close(self) -> None:
        """Fail the requests in flight. The engine cannot be used again."""
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
        await asyncio.get_running_loop().run_in_executor(self._queue, self._discard)
        self._queue.shutdown(wait=False)

    def _serve(
        self, request: dict[str, Any], on_text: Callable[[str], None], cancelled: threading.Event
    ) -> Output:
        if self._child and self._child.poll() is not None:
            self._discard()
        with self._lock:
            if self._closed or cancelled.is_set():
                raise ModelError("The local model was closed.", ErrorCode.INVALID_STATE)
            child = self._child or self._start()
            self._serving = cancelled
        output = None
        try:
            output = _exchange(child, request, on_text)
            return output
        finally:
            with self._lock:
                self._serving = None
            if output is None or cancelled.is_set():
                self._discard()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}._worker", *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the host to act on.
        )
        self._reap = weakref.finalize(self, _reap, self._child)
        return self._child

    def _discard(self) -> None:
        if self._child:
            self._child = None
            self._reap()


def _exchange(
    child: "subprocess.Popen[bytes]", request: dict[str, Any], on_text: Callable[[str], None]
) -> Output:
    assert child.stdin
    assert child.stdout
    with suppress(BrokenPipeError):  # Its last words, read below, say why.
        child.stdin.write(json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n")
        child.stdin.flush()
    text = ""
    for line in child.stdout:
        if not line.endswith(b"\n"):
            break
        event = json.loads(line)
        if "error" in event:
            raise ModelError(event["error"], event["code"])
        if "stop" in event:
            return Output(text, event["stop"], Usage(*event["usage"]))
        text += event["text"]
        on_text(event["text"])
    message = f"The local model's process ended with status {child.wait()} before it replied."
    raise ModelError(message, ErrorCode.INTERNAL_ERROR)


def _reap(child: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
