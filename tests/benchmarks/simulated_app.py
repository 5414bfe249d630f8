from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.simulator import SimulatedEngine

BATCH = 8
STEP_SECONDS = 0.01


def bare():
    return SimulatedEngine(BATCH, STEP_SECONDS).app()


def gated():
    return AdmissionMiddleware(bare())
