"""The rest of the plugin API: what the built-in plugins use beyond `olane` and `olane.records`."""

from olane._host.host import home
from olane._journal.as_text import one_line, printable
from olane._journal.chain import Journal, now_ms
from olane._journal.codec import Block, cid_text
from olane._journal.state import CallState, LaneState, text_of, value_of
from olane._journal.store import Batch, LaneInfo, LaneQuery, Store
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
from olane._values.address import CAPABILITIES
from olane._values.errors import Suspended, describe, did_you_mean, logger
from olane._values.json import encodable, from_json, to_json
from olane._values.shape import Shape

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
    "rules_of",
    "scope_text",
    "text_of",
    "to_json",
    "traced",
    "value_of",
]
