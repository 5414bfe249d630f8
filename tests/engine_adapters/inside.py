"""The middleware's link to a double, once that has had its first call."""

from tests.harness import Call, until


def services_of(double):
    layer = double.app.middleware_stack
    while not hasattr(layer, "_runtime"):
        layer = layer.app
    return layer._runtime.services


def link_of(double):
    return services_of(double).engine


async def started(double):
    await Call(double.app, path="/admission/status", method="GET", body=b"")
    return link_of(double)


async def next_reading(double, is_wanted=lambda reading: True):
    """Of the engine's queue, once the gate has it."""
    controller, readings = services_of(double).controller, []
    deliver = controller.read_engine
    controller.read_engine = lambda reading: (deliver(reading), readings.append(reading))
    await until(lambda: readings and is_wanted(readings[-1]))
    return readings[-1]


async def until_its_queue_stands(double):
    await next_reading(double, lambda reading: reading.standing)
