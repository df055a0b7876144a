"""The child process: a request on each line of stdin, and its events as lines on stdout."""

import json
import os
import sys
import threading
from queue import SimpleQueue
from typing import Any

from olane import ErrorCode, OlaneError
from olane.plugins.models.local._llama import Llama


def main(source: str, context_tokens: str) -> None:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    def send(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        if not os.path.isabs(source):  # noqa: PTH117
            from olane.plugins.models.local._fetch import fetch

            source = str(fetch(source))
        llama = Llama(source, int(context_tokens))
        while True:
            stop, usage = llama.complete(json.loads(requests.get()), lambda text: send(text=text))
            send(stop=stop, usage=usage)
    except OlaneError as error:
        send(error=error.message, code=error.code)
    except Exception as error:
        message = f"The local model {source} failed: {type(error).__name__}: {error}"
        send(error=message, code=ErrorCode.INTERNAL_ERROR)
    os._exit(1)


def _listen(requests: SimpleQueue[bytes]) -> None:
    """The pipe closes when the host dies, however it dies, and then so does this process."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
