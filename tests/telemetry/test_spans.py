import pytest
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from asgi_admission import AdmissionMiddleware
from tests.harness import Call, chunk, event, start, token, turns
from tests.request.test_endings import LAST, sends, until_disconnect

pytestmark = pytest.mark.anyio
USAGE = chunk(event(choices=[], usage={"prompt_tokens": 12, "completion_tokens": 5}))


async def attributes_after(steps, leaves=False, **settings):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    gated = AdmissionMiddleware(sends(*steps), **settings)
    call = Call(OpenTelemetryMiddleware(gated, tracer_provider=provider))
    await turns()
    if leaves:
        call.leave()
    await call
    (span,) = [span for span in exporter.get_finished_spans() if span.kind is SpanKind.SERVER]
    return span.attributes


async def test_the_span_gets_the_wait_the_outcome_and_the_tokens(log):
    seen = await attributes_after((start(), chunk(token()), USAGE, LAST))
    assert (seen["admission.outcome"], seen["admission.queue_ms"]) == ("completed", 0)
    assert (seen["gen_ai.usage.input_tokens"], seen["gen_ai.usage.output_tokens"]) == (12, 5)


async def test_an_abandoned_request(log):
    seen = await attributes_after((start(), chunk(token()), until_disconnect), leaves=True)
    assert (seen["admission.outcome"], seen["gen_ai.usage.output_tokens"]) == ("disconnected", 1)


async def test_a_refusal(log):
    seen = await attributes_after((), max_body=1)
    assert (seen["admission.outcome"], seen["admission.reason"]) == ("rejected", "body_too_large")
    assert "gen_ai.usage.output_tokens" not in seen
