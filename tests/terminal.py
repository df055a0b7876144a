"""Running the `olane` command: through pipes, or at a real terminal."""

import os
import re
import select
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "olane.plugins.cli"]


def olane(*words, status=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, words)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        check=False,
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


class Terminal:
    """The command on a pseudo-terminal, where Ctrl-C is a key."""

    def __init__(self, *words):
        self._screen, side = os.openpty()
        take_control = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        command = [sys.executable, "-c", take_control, *COMMAND, *map(str, words)]
        self._child = subprocess.Popen(command, stdin=side)
        os.close(side)
        self.raw, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._screen)

    @property
    def text(self):
        return re.sub(r"\x1b\[\d+m", "", self.raw.decode(errors="replace")).replace("\r\n", "\n")

    def _read(self):
        try:
            if select.select([self._screen], [], [], 1)[0]:
                self.raw += (data := os.read(self._screen, 2**16))
                return bool(data)
        except OSError:
            return False
        return True

    def expect(self, words):
        deadline = time.monotonic() + 60
        while (found := self.text.find(words, self._seen)) < 0:
            assert time.monotonic() < deadline, self.text
            assert self._read(), self.text
        self._seen = found + len(words)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def status(self):
        while self._read():
            pass
        assert "Traceback" not in self.text, self.text
        return self._child.wait(60)
