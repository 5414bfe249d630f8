"""The middleware's link to a double, once that has had its first call."""

from tests.harness import until


def link_of(double):
    layer = double.app.middleware_stack
    while not hasattr(layer, "_runtime"):
        layer = layer.app
    return layer._runtime.services.engine


async def until_its_queue_stands(double):
    link, readings = link_of(double), []
    deliver = link.on_reading
    link.on_reading = lambda reading: (deliver(reading), readings.append(reading))
    await until(lambda: readings and readings[-1].standing)
