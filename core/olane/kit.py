"""The rest of the plugin API: what the built-in plugins use beyond `olane` and `olane.records`."""

from olane._host.host import home
from olane._journal.codec import Block, cid_text
from olane._journal.journal import Journal, now_ms
from olane._journal.state import CallState, LaneState, load_payload, result_text
from olane._journal.store import Batch, LaneInfo, LaneQuery, Store
from olane._journal.text import one_line, printable
from olane._lanes.capability import Draft
from olane._lanes.inheritance import rules_of
from olane._lanes.manager import ANY_SCOPE
from olane._lanes.options import (
    LANE_ID,
    LaneOptions,
    options_as_json,
    scope_text,
)
from olane._lanes.reach import Catalog
from olane._lanes.runner import Runner
from olane._nodes.call import Origin
from olane._nodes.node import PROTOCOL
from olane._nodes.registry import no_node, prefixes
from olane._nodes.tool import Tool
from olane._nodes.tracer import Span, Tracer, traced
from olane._nodes.transport import Transport
from olane._schema.json import escape_surrogates, from_json, to_json
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import Suspended, did_you_mean, logger, redacted_message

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
    "Schema",
    "Span",
    "Store",
    "Suspended",
    "Tool",
    "Tracer",
    "Transport",
    "cid_text",
    "did_you_mean",
    "escape_surrogates",
    "from_json",
    "home",
    "load_payload",
    "logger",
    "no_node",
    "now_ms",
    "one_line",
    "options_as_json",
    "prefixes",
    "printable",
    "redacted_message",
    "result_text",
    "rules_of",
    "scope_text",
    "to_json",
    "traced",
]
