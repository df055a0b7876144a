"""Records to DAG-CBOR blocks and back. Nothing else in Olane writes a block."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeAlias, get_args

import libipld
import msgspec

import olane.records as records
from olane._schema.json import to_jsonable
from olane._values.errors import ErrorCode, OlaneError, StoreError
from olane._values.status import LaneStatus

JOURNAL_VERSION = 1
Block: TypeAlias = tuple[bytes, bytes]  # a CID, and the bytes that it names

TAGS: dict[type, Any] = {cls: cls.__struct_config__.tag for cls in get_args(records.Record)}
_CLASSES = {tag: cls for cls, tag in TAGS.items()}
_FLAT = frozenset({records.Notice, records.Attempt, records.Result, records.Cycle, records.Signal})
_LINKS = (bytes,)
_CID_PREFIX = b"\x01\x71\x12\x20"  # version 1, DAG-CBOR, SHA-256, 32 bytes

cid_text: Callable[[bytes], str] = libipld.encode_cid


def cid_of(data: bytes) -> bytes:
    return _CID_PREFIX + sha256(data).digest()


def parse_cid(text: str) -> Any:
    """A `multiformats.CID` from any spelling of it."""
    from multiformats import CID

    try:
        cid = CID.decode(text)
        return cid.set(base="base32") if cid.version else cid
    except Exception as error:  # multiformats raises many kinds
        raise OlaneError(f"{text!r:.100} is not a CID.", ErrorCode.INVALID_PARAMETERS) from error


def encode(
    record: records.Record, previous: bytes | None, time: int, shared: dict[bytes, bytes]
) -> Block:
    """Blocks that the record links to go into `shared`. Raises for text that is not `storable`."""
    if type(record) in _FLAT:
        fields = msgspec.to_builtins(record)
    elif type(record) is records.Prompt:
        link, shared[link] = _setup_block(record.setup)
        fields = _fields(msgspec.structs.replace(record, setup=link))
    else:
        fields = _fields(record)
    fields["prev"], fields["time"] = previous, time
    data = libipld.encode_dag_cbor(fields)
    return _CID_PREFIX + sha256(data).digest(), data


@lru_cache(maxsize=16)  # most lanes have the setup of one before them
def _setup_block(setup: records.Setup) -> Block:
    data = libipld.encode_dag_cbor(_fields(setup))
    return cid_of(data), data


def _fields(value: msgspec.Struct) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(value, builtin_types=_LINKS)
    for name, item in fields.items():
        if type(item) is tuple:
            fields[name] = list(item)  # libipld takes no tuple
    return fields


def decode(data: bytes) -> tuple[dict[str, Any], bytes | None]:
    """A block's fields, and the link to the shared block that it needs, if any."""
    fields = libipld.decode_dag_cbor(data)
    if fields["record"] == "start" and fields["version"] > JOURNAL_VERSION:
        raise StoreError(
            f"The journal has version {fields['version']}, and this Olane reads up to "
            f"{JOURNAL_VERSION}. Upgrade Olane.",
            ErrorCode.NOT_IMPLEMENTED,
        )
    return fields, fields["setup"] if fields["record"] == "prompt" else None


def structure(fields: dict[str, Any], shared: bytes | None) -> records.Record:
    own = {key: value for key, value in fields.items() if key not in ("prev", "time")}
    if shared is not None:
        own["setup"] = libipld.decode_dag_cbor(shared)
    record: records.Record = msgspec.convert(own, _CLASSES[own["record"]], builtin_types=_LINKS)
    return record


def as_json(record: records.Record) -> dict[str, Any]:
    """A record's own fields in JSON's types, with links as text."""
    return {
        name: cid_text(value) if type(value) is bytes else to_jsonable(value)
        for name, value in _fields(record).items()
        if name != "record"
    }


def storable(value: Any) -> Any:
    """A record as it will read back: with lone surrogates spelt out, and no subclass of `str`."""
    if isinstance(value, msgspec.Struct):
        parts = {name: storable(part) for name, part in msgspec.structs.asdict(value).items()}
        return type(value)(**parts)
    if isinstance(value, (list, tuple)):
        return tuple(map(storable, value))
    return to_jsonable(value) if isinstance(value, str) and type(value) is not LaneStatus else value
