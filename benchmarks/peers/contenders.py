"""Each contender, added to a FastAPI app as its own documentation says.

Each returns the decorator for the gated endpoints, since one of them is no middleware.
"""

BARE, OURS = "bare", "asgi-admission"
BALANCER, LIMITER = "fastapi-balancer", "fastapi-concurrency-limiter"
OPENTELEMETRY = "opentelemetry"


def _unchanged(endpoint):
    return endpoint


def _bare(app, paths, permits, queue_timeout):
    return _unchanged


def _ours(app, paths, permits, queue_timeout):
    """The one line of the README. What is not a default comes from the environment."""
    from asgi_admission import AdmissionMiddleware

    app.add_middleware(AdmissionMiddleware)
    return _unchanged


def _balancer(app, paths, permits, queue_timeout):
    from fastapi_balancer import Balancer

    # With a capacity given, it sends no probes at start-up.
    endpoints = {path: {"capacity": permits} for path in paths}
    Balancer(endpoints=endpoints, queue_timeout=queue_timeout, ui={"enable": False}).wrap(app)
    return _unchanged


def _limiter(app, paths, permits, queue_timeout):
    from fastapi_concurrency_limiter import Limiter, Resource

    model = Resource(permits)
    return Limiter(timeout=queue_timeout, resources=[model]).resources([model])


def _opentelemetry(app, paths, permits, queue_timeout):
    """One span a request, batched and then thrown away. No metrics."""
    from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Discard(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    # A global provider would also switch on FastAPI's own tracing.
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard()))
    app.add_middleware(
        OpenTelemetryMiddleware,
        tracer_provider=provider,
        exclude_spans=["receive", "send"],
        excluded_urls="/v1/models,/health",
    )
    return _unchanged


CONTENDERS = {
    BARE: _bare,
    OURS: _ours,
    BALANCER: _balancer,
    LIMITER: _limiter,
    OPENTELEMETRY: _opentelemetry,
}
