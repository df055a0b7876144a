"""OpenTelemetry spans for lanes, model calls and tools, if the application has a provider."""

import os
import sys
from typing import TYPE_CHECKING

from olane import Host, hookimpl
from olane.kit import Tracer

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["Telemetry"]

_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Telemetry:
    """A plugin for `Host(plugins=[...], disable=["otel"])`, to use a provider that is not global.

    With `content`, spans carry prompts, replies, arguments, results and the text of errors.
    """

    def __init__(self, provider: "TracerProvider", *, content: bool = False) -> None:
        self._provider, self._content = provider, content

    @hookimpl
    def olane_tracer(self, host: Host) -> Tracer:
        from olane.plugins.otel._tracer import GenAiTracer

        return GenAiTracer(host, self._provider, content=self._content)


@hookimpl
def olane_tracer(host: Host) -> Tracer | None:
    # An application that has set up a provider has imported the API, or named one to load.
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, (trace.ProxyTracerProvider, trace.NoOpTracerProvider)):
        return None
    wanted = os.environ.get(_CONTENT, "").strip().lower() in ("true", "span_only", "span_and_event")
    return Telemetry(provider, content=wanted).olane_tracer(host)
