"""CURVE keys in `OLANE_HOME/keys`: this home's own pair, and the public keys that it allows."""

import os
import re
import struct
from pathlib import Path

import zmq
import zmq.utils.z85

from olane import ErrorCode, OlaneError
from olane.kit import home, logger

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def folder() -> Path:
    return home() / "keys"


def create(name: str) -> Path:
    """Make this home's pair. Returns the public file, which others put in their own folders."""
    if not _NAME.fullmatch(name):
        raise _bad(f"{name!r:.80} cannot name a key. Use up to 64 of A-Z a-z 0-9 _ -")
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder().mkdir(mode=0o700, exist_ok=True)
    if taken := [
        *_files(".secret"),
        *(path for path in _files(".key") if path.stem.lower() == name.lower()),
    ]:
        raise _bad(f"{taken[0]} exists. Remove it first if you want a new key.")
    public, secret = zmq.curve_keypair()
    with os.fdopen(
        os.open(folder() / f"{name}.secret", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb"
    ) as file:
        file.write(secret + b"\n")
    (path := folder() / f"{name}.key").write_bytes(public + b"\n")
    return path


def own() -> tuple[bytes, bytes]:
    """The public key and the secret one."""
    if len(found := _files(".secret")) != 1:
        raise _bad(
            f"TCP needs one secret key in {folder()}, and there are {len(found)}. "
            "Make it with `olane keys NAME`."
        )
    if found[0].stat().st_mode & 0o077:
        raise _bad(f"Others can read {found[0]}. Run chmod 600 on it.")
    secret = _read(found[0]).encode()
    return zmq.curve_public(secret), secret


def allowed() -> dict[str, str]:
    """Names by key. It is read afresh each time, so that a change needs no restart."""
    names = {}
    for path in _files(".key"):
        try:
            names[_read(path)] = re.sub(r"[^\w-]", "_", path.stem)
        except OlaneError as error:
            logger.warning("%s", error)
    return names


def named(name: str) -> str:
    for path in _files(".key"):
        if path.stem.lower() == name.lower():
            return _read(path)
    raise _bad(f"There is no {name}.key in {folder()}. Copy it from the machine that made it.")


def _files(suffix: str) -> list[Path]:
    return sorted(path for path in folder().glob("*") if path.suffix.lower() == suffix)


def _read(path: Path) -> str:
    try:
        key = path.read_text(encoding="utf-8-sig").strip()
        if len(key) == 40 and len(zmq.utils.z85.decode(key)) == 32:
            return key
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise _bad(f"{path} is not a key in UTF-8 ({type(error).__name__}).") from None
    raise _bad(f"{path} is not a key: it must hold one line of 40 characters.")


def _bad(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
