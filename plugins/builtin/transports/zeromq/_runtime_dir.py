"""The files by which processes of one user find each other, and keep out of each other's way."""

import errno
import fcntl
import hashlib
import json
import os
import socket
import stat
import time
from contextlib import suppress
from pathlib import Path

from olane import ErrorCode, OlaneError
from olane.kit import home
from olane.plugins.transports.zeromq import _forks

_LONGEST_FOLDER = 80  # a socket's whole path holds about 104 bytes


def _private(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        found = path.lstat()
    except OSError as error:
        raise OlaneError(
            f"{path} cannot be made: {error.strerror}.", ErrorCode.NOT_CONFIGURED
        ) from error
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OlaneError(
            f"{path} must be a folder that only you can enter.", ErrorCode.NOT_AUTHORIZED
        )
    return path


def run_folder() -> Path:
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    return _private(home() / "run")


def new_socket_path() -> Path:
    folder = run_folder()
    if len(os.fsencode(folder)) > _LONGEST_FOLDER:
        folder = _private(Path(f"/tmp/olane-{os.getuid()}"))
    for old in folder.glob("*.sock"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            # A killed process leaves its socket behind.
            if (
                time.time() - old.stat().st_mtime > 60
                and probe.connect_ex(str(old)) == errno.ECONNREFUSED
            ):
                old.unlink()
    return folder / f"{os.urandom(6).hex()}.sock"


class Claim:
    """A name that one live process holds, by a lock that dies with it."""

    def __init__(self, name: str) -> None:
        self._path = run_folder() / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.lock"
        while True:
            self._file = self._path.open("a+")
            _forks.lock_files.add(self._file)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.seek(0)
                holder = self._file.read().strip() or "another"
                self._file.close()
                raise OlaneError(
                    f"{name} is already served by process {holder}.", ErrorCode.INVALID_STATE
                ) from None
            if os.fstat(self._file.fileno()).st_nlink:  # or its last holder has just removed it
                break
            self._file.close()
        self._file.truncate(0)
        print(os.getpid(), file=self._file, flush=True)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def publish(endpoints: list[str]) -> None:
    """Write the discovery file, whole or not at all."""
    draft = run_folder() / "os.json"
    draft.touch(mode=0o600)
    draft.write_text(json.dumps({"leaderAddress": "o://leader", "transports": endpoints}) + "\n")
    draft.replace(home() / "os.json")


def unpublish() -> None:
    (home() / "os.json").unlink(missing_ok=True)


def leader_endpoint() -> str:
    path = home() / "os.json"
    try:
        return str(json.loads(path.read_bytes())["transports"][0])
    except FileNotFoundError:
        raise OlaneError(f"There is no {path}.", ErrorCode.FAILED_TO_DIAL_TARGET) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise OlaneError(
            f"{path} is not a discovery file: {error!r}.", ErrorCode.FAILED_TO_DIAL_TARGET
        ) from error
