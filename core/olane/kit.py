"""The rest of the plugin API: what the built-in plugins use beyond `olane` and `olane.records`."""

from olane._engine.call_request import CallRequest
from olane._engine.capability import Draft
from olane._engine.client_tools import client_tools_of
from olane._engine.equipment import model_settings
from olane._engine.lane_call import LaneCall
from olane._engine.model_turn import ModelTurn, model_turn
from olane._engine.options import (
    LANE_ID,
    LaneOptions,
    RequestOptions,
    options_as_json,
    scope_text,
    with_output_as_schema,
)
from olane._engine.reach import Catalog
from olane._engine.request import workflow_intent
from olane._engine.runner import Runner
from olane._engine.sub_lanes import child_id
from olane._host.defaults import Default
from olane._host.host import home
from olane._host.transport import Transport
from olane._journal.codec import Block, cid_text
from olane._journal.holds import hold_signal, release_signal, why_held
from olane._journal.journal import Journal
from olane._journal.keys import call_order, outer_keys
from olane._journal.signals import CANCEL, signal_record, wake_signal
from olane._journal.state import LaneState, characters_of
from olane._journal.steps import WORKFLOW_KEY, CallState, result_text
from olane._journal.store import Batch, CostQuery, CostRow, LaneInfo, LaneQuery, Progress, Store
from olane._journal.text import one_line, printable
from olane._journal.version1 import tokens_of_sub_lanes
from olane._lanes.costs import Costs, CostTotal
from olane._lanes.finding import ANY_SCOPE
from olane._nodes.arguments import bind, final_values
from olane._nodes.call import Origin
from olane._nodes.lane_view import LaneView
from olane._nodes.node import PROTOCOL
from olane._nodes.registry import no_node, prefixes
from olane._nodes.tool import Tool
from olane._nodes.tracer import Span, Tracer, traced
from olane._schema.json import digest, escape_surrogates, from_json, load_payload, to_json
from olane._schema.schema import Schema
from olane._values.address import CAPABILITIES
from olane._values.errors import (
    DamageError,
    NotSentError,
    Suspended,
    TransientError,
    did_you_mean,
    logger,
)
from olane._values.fallback import model_names, model_text
from olane._values.files import FilesAside, as_file, describe, with_files
from olane._values.forks import check_not_forked, detach_descriptor
from olane._values.media_types import is_text
from olane._values.secrets import redacted_message
from olane._values.world import now_ms

__all__ = [
    "ANY_SCOPE",
    "CANCEL",
    "CAPABILITIES",
    "LANE_ID",
    "PROTOCOL",
    "WORKFLOW_KEY",
    "Batch",
    "Block",
    "CallRequest",
    "CallState",
    "Catalog",
    "CostQuery",
    "CostRow",
    "CostTotal",
    "Costs",
    "DamageError",
    "Default",
    "Draft",
    "FilesAside",
    "Journal",
    "LaneCall",
    "LaneInfo",
    "LaneOptions",
    "LaneQuery",
    "LaneState",
    "LaneView",
    "ModelTurn",
    "NotSentError",
    "Origin",
    "Progress",
    "RequestOptions",
    "Runner",
    "Schema",
    "Span",
    "Store",
    "Suspended",
    "Tool",
    "Tracer",
    "TransientError",
    "Transport",
    "as_file",
    "bind",
    "call_order",
    "characters_of",
    "check_not_forked",
    "child_id",
    "cid_text",
    "client_tools_of",
    "describe",
    "detach_descriptor",
    "did_you_mean",
    "digest",
    "escape_surrogates",
    "final_values",
    "from_json",
    "hold_signal",
    "home",
    "is_text",
    "load_payload",
    "logger",
    "model_names",
    "model_settings",
    "model_text",
    "model_turn",
    "no_node",
    "now_ms",
    "one_line",
    "options_as_json",
    "outer_keys",
    "prefixes",
    "printable",
    "redacted_message",
    "release_signal",
    "result_text",
    "scope_text",
    "signal_record",
    "to_json",
    "tokens_of_sub_lanes",
    "traced",
    "wake_signal",
    "why_held",
    "with_files",
    "with_output_as_schema",
    "workflow_intent",
]
