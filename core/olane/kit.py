"""The rest of the plugin API: what the built-in plugins use beyond `olane` and `olane.records`."""

from olane._address import CAPABILITIES
from olane._call import Origin
from olane._capability import Draft
from olane._codec import Block, cid_text
from olane._errors import Suspended, describe, did_you_mean, logger
from olane._host import home
from olane._journal import Journal, now_ms
from olane._json import encodable, from_json, to_json
from olane._manager import ANY_SCOPE
from olane._node import PROTOCOL
from olane._options import (
    LANE_ID,
    LaneOptions,
    check_options,
    options_as_json,
    scope_text,
)
from olane._reach import Catalog
from olane._registry import no_node, prefixes
from olane._runner import Runner
from olane._shape import Shape
from olane._state import CallState, LaneState, text_of, value_of
from olane._store import Batch, LaneInfo, LaneQuery, Store
from olane._tool import Tool
from olane._trace import one_line, printable
from olane._tracer import Span, Tracer, traced
from olane._transport import Transport

__all__ = [
    "ANY_SCOPE",
    "CAPABILITIES",
    "LANE_ID",
    "PROTOCOL",
    "Batch",
    "Block",
    "CallState",
    "Catalog",
    "Draft",
    "Journal",
    "LaneInfo",
    "LaneOptions",
    "LaneQuery",
    "LaneState",
    "Origin",
    "Runner",
    "Shape",
    "Span",
    "Store",
    "Suspended",
    "Tool",
    "Tracer",
    "Transport",
    "check_options",
    "cid_text",
    "describe",
    "did_you_mean",
    "encodable",
    "from_json",
    "home",
    "logger",
    "no_node",
    "now_ms",
    "one_line",
    "options_as_json",
    "prefixes",
    "printable",
    "scope_text",
    "text_of",
    "to_json",
    "traced",
    "value_of",
]
