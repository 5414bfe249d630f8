"""SGLang's own app with the middleware added. Each tokenizer worker imports this by name."""

import importlib

from starlette.middleware import Middleware

from ..engines.sglang import SERVER_MODULE, mark_warm_up
from ..middleware import AdmissionMiddleware
from ..telemetry.log import tell_operator

_server = importlib.import_module(SERVER_MODULE)
if not mark_warm_up(_server):
    tell_operator(
        "this SGLang's warm-up request cannot be told from a client's, so it is gated too. "
        "If it gets refused, add --skip-server-warmup."
    )

app = _server.app
# Inside the API key check, so that a wrong key takes no place. Some versions have added that by
# now; the others add it later, which also puts it outside.
_names = [getattr(layer.cls, "__name__", "") for layer in app.user_middleware]
_position = next((i + 1 for i, name in enumerate(_names) if "ApiKey" in name), 0)
app.user_middleware.insert(_position, Middleware(AdmissionMiddleware))
