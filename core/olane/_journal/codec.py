"""Records to DAG-CBOR blocks and back. Nothing else in Olane writes a block."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeAlias, get_args

import libipld
import msgspec

import olane.records as records
from olane._schema.json import to_jsonable
from olane._values.errors import ErrorCode, OlaneError, StoreError

JOURNAL_VERSION = 2
Block: TypeAlias = tuple[bytes, bytes]  # a CID, and the bytes that it names

TAGS: dict[type, Any] = {cls: cls.__struct_config__.tag for cls in get_args(records.Record)}
_CLASSES = {tag: cls for cls, tag in TAGS.items()}
# The field of a record that is stored as a block of its own, so that lanes can share it.
_SHARED_FIELD: dict[type, str] = {
    records.Start: "definition",
    records.Change: "definition",
    records.Prompt: "setup",
}
_FLAT = frozenset({records.Attempt, records.Cycle, records.InnerCall})  # no tuple, and no link
_LINKS = (bytes,)
_CID_PREFIX = b"\x01\x71\x12\x20"  # version 1, DAG-CBOR, SHA-256, 32 bytes

cid_text: Callable[[bytes], str] = libipld.encode_cid


def cid_of(data: bytes) -> bytes:
    return _CID_PREFIX + sha256(data).digest()


def cid_bytes(text: str) -> bytes:
    """The reverse of `cid_text`."""
    return libipld.decode_multibase(text)[1]


def damaged_cid_text(cid: bytes) -> str:
    """A name for a block whose stored CID may itself be malformed."""
    return cid_text(_CID_PREFIX + cid[-32:].rjust(32, b"\0"))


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
    kind = type(record)
    if kind in _SHARED_FIELD:
        name = _SHARED_FIELD[kind]
        link, shared[link] = _shared_block(getattr(record, name))
        record = msgspec.structs.replace(record, **{name: link})
    fields = msgspec.to_builtins(record) if kind in _FLAT else _fields(record)
    fields["prev"] = previous
    fields["time"] = time
    data = libipld.encode_dag_cbor(fields)
    return _CID_PREFIX + sha256(data).digest(), data


@lru_cache(maxsize=32)  # most lanes have the setup and the definition of one before them
def _shared_block(value: msgspec.Struct) -> Block:
    data = libipld.encode_dag_cbor(_fields(value))
    return cid_of(data), data


def _fields(value: msgspec.Struct) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(value, builtin_types=_LINKS)
    for name, item in fields.items():
        if type(item) is tuple:
            fields[name] = list(item)  # libipld takes no tuple
    if "waits" in fields:
        for wait in fields["waits"]:
            wait["defaults"] = list(wait.get("defaults", ()))
    return fields


def decode(data: bytes) -> tuple[dict[str, Any], list[bytes]]:
    """A block's fields, and the links to the shared blocks that it needs. Files are apart."""
    fields = libipld.decode_dag_cbor(data)
    if fields.get("version", 0) > JOURNAL_VERSION:
        raise StoreError(
            f"The journal has version {fields['version']}, and this Olane reads up to "
            f"{JOURNAL_VERSION}. Upgrade Olane.",
            ErrorCode.NOT_IMPLEMENTED,
        )
    links = [fields[name] for name in ("setup", "definition") if name in fields]
    return fields, links


def structure(fields: dict[str, Any], shared: Mapping[bytes, bytes]) -> records.Record:
    own = {key: value for key, value in fields.items() if key not in ("prev", "time")}
    cls = _CLASSES[own["record"]]
    if (name := _SHARED_FIELD.get(cls)) and name in own:
        own[name] = libipld.decode_dag_cbor(shared[own[name]])
    record: records.Record = msgspec.convert(own, cls, builtin_types=_LINKS)
    return record


def as_json(record: records.Record) -> dict[str, Any]:
    """A record's own fields in JSON's types, with links as text."""
    fields = _fields(record)
    del fields["record"]
    if type(record) is records.Change:
        del fields["definition"]  # applications pass this record on to their clients
    links = [fields[name] for name in ("previous", "oldest") if type(fields.get(name)) is dict]
    for holder in (fields, *links, *fields.get("files", ())):
        for name, value in holder.items():
            if type(value) is bytes:
                holder[name] = cid_text(value)
    return dict(to_jsonable(fields))


def storable(value: Any) -> Any:
    """A record as it will read back: with lone surrogates spelt out, and no subclass of `str`."""
    if isinstance(value, msgspec.Struct):
        parts = {name: storable(part) for name, part in msgspec.structs.asdict(value).items()}
        return type(value)(**parts)
    if isinstance(value, (list, tuple)):
        return tuple(map(storable, value))
    if isinstance(value, str) and type(value) is not records.LaneStatus:
        return to_jsonable(value)
    return value
