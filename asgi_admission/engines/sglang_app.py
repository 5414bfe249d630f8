"""SGLang's own app with the middleware added. Each tokenizer worker imports this by name."""

import importlib

from ..middleware import AdmissionMiddleware
from ..observe.log import tell_operator
from .sglang import SERVER_MODULE
from .sglang_warm_up import mark_warm_up

_server = importlib.import_module(SERVER_MODULE)
if not mark_warm_up(_server):
    tell_operator(
        "this SGLang's warm-up request cannot be told from a client's, so it is gated too. "
        "If it gets refused, add --skip-server-warmup."
    )

app = _server.app
app.add_middleware(AdmissionMiddleware)
