"""Records to DAG-CBOR blocks and back. Nothing else in Olane writes a block."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from hashlib import sha256
from typing import Any, TypeAlias

import attrs
import libipld

import olane.records as records
from olane._values.errors import ErrorCode, OlaneError, StoreError
from olane._values.json import encodable
from olane._values.status import LaneStatus

JOURNAL_VERSION = 1
Block: TypeAlias = tuple[bytes, bytes]  # a CID, and the bytes that it names

TAGS: dict[type, str] = {
    records.Start: "start",
    records.Status: "status",
    records.Prompt: "prompt",
    records.Notice: "notice",
    records.Reply: "reply",
    records.Attempt: "attempt",
    records.Result: "result",
    records.Cycle: "step",
    records.Signal: "signal",
    records.Child: "child",
}
_CLASSES = {tag: cls for cls, tag in TAGS.items()}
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
) -> tuple[records.Record, Block]:
    """The record as it will read back, and its block. Blocks that it links to go into `shared`."""
    cls: Any = type(record)
    try:
        fields = _unstructurer(cls)(record)
        if cls is records.Prompt:
            link, shared[link] = _setup_block(fields["setup"])
            fields["setup"] = link
        fields["record"], fields["prev"], fields["time"] = TAGS[cls], previous, time
        data = libipld.encode_dag_cbor(fields)
    except ValueError:
        escaped = _escaped(record)
        if escaped == record:
            raise
        return encode(escaped, previous, time, shared)
    return record, (_CID_PREFIX + sha256(data).digest(), data)


@lru_cache(maxsize=16)  # most lanes have the setup of one before them
def _setup_block(setup: records.Setup) -> Block:
    data = libipld.encode_dag_cbor(_converter().unstructure(setup))
    return cid_of(data), data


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
    own = {key: value for key, value in fields.items() if key not in ("record", "prev", "time")}
    if shared is not None:
        own["setup"] = libipld.decode_dag_cbor(shared)
    record: records.Record = _converter().structure(own, _CLASSES[fields["record"]])
    return record


def as_json(record: Any) -> dict[str, Any]:
    """A record's fields in JSON's types, with links as text."""
    fields = _converter().unstructure(record)
    return {
        key: cid_text(value) if type(value) is bytes else value for key, value in fields.items()
    }


def _escaped(value: Any) -> Any:
    if attrs.has(type(value)):
        return attrs.evolve(value, **_escaped(attrs.asdict(value, recurse=False)))
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple(map(_escaped, value))
    return encodable(value) if isinstance(value, str) else value


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


@cache
def _converter() -> Any:
    import cattrs
    import cattrs.fns

    converter = cattrs.Converter(
        omit_if_default=True,
        forbid_extra_keys=True,
        detailed_validation=False,
        unstruct_collection_overrides={Sequence: list, tuple: list},
    )
    kind: Any
    for kind in (str, int, bool, bytes):
        converter.register_structure_hook(kind, _exactly)
    converter.register_structure_hook(LaneStatus, lambda value, _: LaneStatus(value))
    converter.register_structure_hook(str | int | None, lambda value, _: value)
    for kind in (str | None, int | None, bytes | None):
        converter.register_unstructure_hook(kind, cattrs.fns.identity)  # which cattrs leaves out
    return converter


@cache
def _unstructurer(cls: type) -> Callable[[Any], dict[str, Any]]:
    from cattrs.gen import make_dict_unstructure_fn, override

    return make_dict_unstructure_fn(
        cls, _converter(), _cattrs_omit_if_default=True, setup=override(unstruct_hook=lambda s: s)
    )
