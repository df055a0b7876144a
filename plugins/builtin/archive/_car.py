"""CAR version 1, and the check of a block by libraries that had no part in writing it."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import dag_cbor
from multiformats import CID, multihash, varint

from olane import ErrorCode, OlaneError
from olane.kit import Block, cid_text

_CID_START = bytes(CID("base32", 1, "dag-cbor", multihash.digest(b"", "sha2-256")))[:4]
_FILE_CID_START = bytes(CID("base32", 1, "raw", multihash.digest(b"", "sha2-256")))[:4]
_CID_BYTES = 36
_SHA_256 = multihash.get("sha2-256")


def refusal(cause: str) -> OlaneError:
    return OlaneError(cause, ErrorCode.INVALID_PARAMETERS)


def is_cid(data: bytes) -> bool:
    return len(data) == _CID_BYTES and data.startswith(_CID_START)


def is_file_cid(data: bytes) -> bool:
    return len(data) == _CID_BYTES and data.startswith(_FILE_CID_START)


def matches(cid: bytes, data: bytes) -> bool:
    start = _FILE_CID_START if is_file_cid(cid) else _CID_START
    return start[:2] + _SHA_256.digest(data) == cid


def check_block(cid: bytes, data: bytes) -> None:
    if not matches(cid, data):
        raise refusal(f"Block {cid_text(cid)} was altered: its bytes do not match its CID.")
    if is_file_cid(cid):
        return
    try:
        dag_cbor.decode(data)  # which refuses any spelling but the canonical one
    except Exception as error:  # dag-cbor's errors share no base with Python's
        raise refusal(
            f"Block {cid_text(cid)} is not strict DAG-CBOR: {str(error)[:200]}"
        ) from error


def check_blocks(blocks: dict[bytes, bytes]) -> None:
    for cid, data in blocks.items():
        check_block(cid, data)


def write(path: Path, roots: Sequence[bytes], blocks: Iterable[Block]) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    header = dag_cbor.encode({"version": 1, "roots": [CID.decode(root) for root in roots]})
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".olane-") as folder:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            for start, rest in [(header, b""), *blocks]:
                file.writelines((varint.encode(len(start) + len(rest)), start, rest))
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)


def read(path: Path, max_bytes: int) -> tuple[list[bytes], dict[bytes, bytes]]:
    """The roots and the checked blocks."""
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise refusal(f"It has {size:,} bytes, over the limit of {max_bytes:,} (max_bytes).")
        roots, blocks = _roots(file, size), dict[bytes, bytes]()
        for section in _sections(file, size):
            cid, data = section[:_CID_BYTES], section[_CID_BYTES:]
            if not (data and (is_cid(cid) or is_file_cid(cid))):
                raise refusal(
                    f"Block {len(blocks) + 1} was altered, or is not DAG-CBOR or a file under "
                    "SHA-256."
                )
            check_block(cid, data)
            blocks[cid] = data
    return roots, blocks


def _roots(file: BinaryIO, size: int) -> list[bytes]:
    start = file.read(16)
    file.seek(0)
    if b"roots" not in start and b"version" not in start and (len(start) == 16 or not start):
        raise refusal("It is not a CAR file." if start else "It is empty.")
    section = next(_sections(file, size), b"")
    try:
        header: Any = dag_cbor.decode(section)
        version = header["version"]
        roots = (
            [bytes(root) for root in header["roots"] if isinstance(root, CID)]
            if version == 1
            else []
        )
    except Exception as error:
        raise refusal("Its header was altered, or it is not a CAR file.") from error
    if version != 1:
        raise refusal(f"It is a CAR of version {version!r:.20}, and Olane reads version 1.")
    if not roots:
        raise refusal("Its header names no lane.")
    return roots


def _sections(file: Any, size: int) -> Iterator[bytes]:
    while (offset := file.tell()) < size:
        try:
            length = varint.decode(file)
        except ValueError:
            length = size
        if length > size - file.tell():
            raise refusal(f"It is truncated: the section at byte {offset:,} runs past the end.")
        yield file.read(length)
