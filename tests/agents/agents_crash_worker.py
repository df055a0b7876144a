"""A sender or a reader that expects to be killed. It notes its progress in a file."""

import os
import sys
import time
from pathlib import Path

from olane import ErrorCode, OlaneError
from olane.plugins.agents import Broker


def send(broker: Broker, name: str, notes: int, first: int, count: int, readers: int) -> None:
    for number in range(first, count):
        id = f"{name}.{number}"
        while True:
            try:
                broker.send(name, f"reader{number % readers}", f"Text of {id}", id=id)
                break
            except OlaneError as error:
                if error.code is not ErrorCode.SEND_FAILED:
                    raise
                time.sleep(0.02)
        os.write(notes, f"{id}\n".encode())


def read(broker: Broker, name: str, notes: int) -> None:
    while True:
        if ids := [mail.id for mail in broker.inbox(name, limit=200)]:
            broker.mark_shown(name, ids)
            os.write(notes, ("\n" + "\n".join(ids) + "\n").encode())
            broker.acknowledge(name, ids)
        time.sleep(0.02)


if __name__ == "__main__":
    name, path, count, readers = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
    notes = os.open(path, os.O_CREAT | os.O_APPEND | os.O_WRONLY)
    if name.startswith("reader"):
        read(Broker(), name, notes)
    # It goes back a little, so that some retries are sure to be of messages already accepted.
    accepted = {line for line in path.read_text().split("\n")[:-1] if line.count(name) == 1}
    send(Broker(), name, notes, max(0, len(accepted) - 3), count, readers)
