"""Spans under the GenAI conventions."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from typing import Any, TypeAlias

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from olane import Call, CapabilityResult, Conversation, Host, LaneStatus, OlaneError
from olane.kit import (
    CAPABILITIES,
    WORKFLOW_KEY,
    LaneView,
    Tool,
    Tracer,
    escape_surrogates,
    load_payload,
    model_names,
    redacted_message,
)
from olane.plugins.otel import _content
from olane.records import Reply, Usage

Finish: TypeAlias = Callable[[Any], object]
# The conventions' names, where they differ from ours.
_PROVIDERS = {
    "anthropic-batch": "anthropic",
    "anthropic-bedrock": "aws.bedrock",
    "anthropic-foundry": "anthropic",
    "anthropic-vertex": "gcp.vertex_ai",
    "openai-responses": "openai",
}


class GenAiTracer(Tracer):
    def __init__(self, host: Host, provider: trace.TracerProvider, *, content: bool) -> None:
        self._host, self._content = host, content
        self._tracer = provider.get_tracer("olane")

    @contextmanager
    def _span(
        self, operation: str, subject: str, kind: SpanKind, attributes: dict[str, Any]
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=kind,
            attributes={"gen_ai.operation.name": operation, **attributes},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:  # a wait and a cancellation are not of this class
                cause = error.__cause__ or error
                name = cause.code.name if isinstance(cause, OlaneError) else type(cause).__name__
                self._fail(span, name, redacted_message(error))
                raise

    def _fail(self, span: Span, kind: str, text: str) -> None:
        span.set_attribute("error.type", kind)
        # An error's text often quotes arguments, so it counts as content.
        span.set_status(StatusCode.ERROR, _content.clipped(text) if self._content else kind)

    def _shows_content(self, span: Span) -> bool:
        return self._content and span.is_recording()

    @contextmanager
    def lane(self, lane: LaneView) -> Iterator[Finish]:
        start, before = lane.state.start, lane.usage
        if start.workflow:
            operation, subject = "invoke_workflow", start.workflow
            attributes = {"gen_ai.workflow.name": subject, "olane.address": start.node}
        else:
            operation, subject = "invoke_agent", start.node
            attributes = _of_model(lane) | {"gen_ai.agent.name": start.node}
            del attributes["gen_ai.provider.name"]  # only a request has one
        attributes |= _of_lane(lane)
        for name in ("parent", "thread", "fork_of", "handoff"):
            if fact := getattr(start, name):
                attributes[f"olane.lane.{name}"] = fact
        with self._span(operation, subject, SpanKind.INTERNAL, attributes) as span:
            try:
                yield _ignore
            finally:
                span.set_attributes(_of_usage(lane.usage, before))
                span.set_attribute("olane.lane.status", lane.status.value)
                span.set_attribute("olane.lane.cycles", lane.cycles)
                span.set_attribute("olane.lane.cid", lane.cid)
                if lane.status is LaneStatus.FAILED:
                    self._fail(span, lane.state.last_status.reason or "error", lane.error or "")
                if self._shows_content(span):
                    done = lane.status is LaneStatus.COMPLETED
                    answer = load_payload(lane.state.steps[-1].record.value) if done else None
                    span.set_attributes(_content.exchange(lane.state, answer))

    def model(self, lane: LaneView, conversation: Conversation) -> AbstractContextManager[Finish]:
        return self.named_model(lane, conversation, "")

    @contextmanager
    def named_model(
        self, lane: LaneView, conversation: Conversation, name: str
    ) -> Iterator[Finish]:
        def finish(reply: Any) -> None:
            if isinstance(reply, Reply):
                span.set_attributes(_of_usage(reply.usage, Usage()))
                span.set_attributes(_of_cache(reply.usage))
                reasons = [_content.finish_reason(reply)]
                span.set_attribute("gen_ai.response.finish_reasons", reasons)
                if self._shows_content(span):
                    span.set_attributes(_content.response(reply))

        attributes = _of_model(lane, name)
        subject = attributes["gen_ai.request.model"]
        with self._span("chat", subject, SpanKind.CLIENT, attributes) as span:
            if self._shows_content(span):
                span.set_attributes(_content.request(lane.state, conversation))
            yield finish

    @contextmanager
    def call(
        self, address: str, tool: Tool, arguments: Mapping[str, Any], call: Call
    ) -> Iterator[Finish]:
        if _is_the_lanes_workflow(call):  # which has the lane's span
            yield _ignore
            return

        def finish(outcome: Any) -> None:
            if isinstance(outcome, CapabilityResult):
                if outcome.error is not None:
                    self._fail(span, "error", redacted_message(outcome.error))
                outcome = outcome.result
            if self._shows_content(span):
                span.set_attribute("gen_ai.tool.call.result", _content.value(outcome))

        remote = address != CAPABILITIES and address not in self._host.nodes
        name, kind = escape_surrogates(tool.name), SpanKind.CLIENT if remote else SpanKind.INTERNAL
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
        attributes |= {"olane.address": address, **_of_call(call)}
        with self._span("execute_tool", name, kind, attributes) as span:
            if self._shows_content(span):
                given = arguments.get("arguments") if remote else arguments
                span.set_attribute("gen_ai.tool.call.arguments", _content.value(given))
            yield finish

    def headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    @contextmanager
    def serving(self, headers: Mapping[str, str]) -> Iterator[Finish]:
        texts = {name: value for name, value in headers.items() if isinstance(value, str)}
        token = context.attach(propagate.extract(texts, context.Context()))
        try:
            yield _ignore
        finally:
            context.detach(token)


def _ignore(_: Any) -> None:
    pass


def _is_the_lanes_workflow(call: Call) -> bool:
    is_first = getattr(call, "key", "") == WORKFLOW_KEY
    return bool(is_first and call.lane and call.lane.state.start.workflow)


def _of_model(lane: LaneView, name: str = "") -> dict[str, Any]:
    provider, _, model = (name or model_names(lane.state.model)[0]).partition(":")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": re.split("@https?://", model)[0] or provider,
        **_of_lane(lane),
    }


def _of_lane(lane: LaneView) -> dict[str, str]:
    start = lane.state.start
    if start.thread:
        # Two scopes may each have a thread of one name.
        scope = "" if start.scope == "null" else f"@{sha256(start.scope.encode()).hexdigest()[:12]}"
        conversation = start.thread + scope
    else:
        conversation = lane.id if start.fork_of else start.first_lane or lane.id
    return {"gen_ai.conversation.id": conversation, "olane.lane.id": lane.id}


def _of_call(call: Call) -> dict[str, str]:
    if not (lane := call.lane):
        return {"olane.lane.id": origin.lane} if (origin := call.origin) else {}
    key = getattr(call, "key", "")
    found = _of_lane(lane) | {"olane.call": escape_surrogates(key)}
    if (known := lane.state.calls.get(key)) and known.request:
        found["gen_ai.tool.call.id"] = known.request.id
    return found


def _of_usage(now: Usage, before: Usage) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": now.input_tokens - before.input_tokens,
        "gen_ai.usage.output_tokens": now.output_tokens - before.output_tokens,
    }


def _of_cache(usage: Usage) -> dict[str, int]:
    """Only for one request: a lane's models may each cache in a way of their own."""
    return {
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
    }
