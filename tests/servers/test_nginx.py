"""KEEPALIVE, through a real proxy to the APIs' own clients."""

import itertools

import anthropic
import openai
import pytest

from tests.processes import RawClient, ServerProcess
from tests.programs import needs_program

from .conftest import PLAIN_HTTP, Server
from .test_sockets import occupy

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:PORT;
        location / {{ proxy_pass {url}; proxy_read_timeout 1s; }}
    }}
}}
"""
MESSAGES = [{"role": "user", "content": "Hi"}]
numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("uvicorn-httptools", tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "template").write_text(CONFIGURATION.format(url=server.url))
    start = 'sed s/PORT/{port}/ "$1/template" > "$1/conf" && exec "$0" -e stderr -p "$1" -c conf'
    with ServerProcess(["sh", "-c", start, needs_program("nginx"), folder], folder) as proxy:
        yield proxy


def client_of(library, url):
    kind = openai.OpenAI if library is openai else anthropic.Anthropic
    http = library.DefaultHttpxClient(**PLAIN_HTTP)
    return kind(base_url=url, api_key="k", max_retries=0, http_client=http)


def chat(url, model):
    completions = client_of(openai, url + "/api/v1").chat.completions
    stream = completions.create(model=model, messages=MESSAGES, stream=True)
    return (each.choices[0].delta.content for each in stream)


def responses(url, model):
    stream = client_of(openai, url + "/api/v1").responses.create(
        model=model, input="Hi", stream=True
    )
    return (each.delta for each in stream)


def messages(url, model):
    stream = client_of(anthropic, url + "/api").messages.create(
        model=model, messages=MESSAGES, max_tokens=9, stream=True
    )
    return (each.delta.text for each in stream)


# Each returns once the 200 has come, and is read later.
APIS = {chat: openai.APIError, responses: openai.APIError, messages: anthropic.APIStatusError}


def test_streams_outlast_the_wait_at_which_nginx_gives_up_on_others(server, proxy):
    holders = [occupy(server, prefix, f"holder-{next(numbers)}") for prefix in ("/kept", "/alone")]
    streams = [ask(proxy.url + "/kept", "m") for ask in APIS]
    body = {"model": "m", "stream": True}
    assert RawClient(proxy.port, "/alone/api/v1/chat/completions", body).status() == 504
    for holder in holders:
        holder.leave()
    assert ["".join(stream) for stream in streams] == ["Hello"] * 3


@pytest.mark.parametrize("ask", APIS)
def test_the_apps_400_after_the_200_is_raised_by_the_client(server, proxy, ask):
    holder = occupy(server, "/kept", f"holder-{next(numbers)}")
    stream = ask(proxy.url + "/kept", "other")
    holder.leave()
    with pytest.raises(APIS[ask], match="No such model"):
        list(stream)


@pytest.mark.parametrize("ask", APIS)
def test_a_refusal_after_the_200_is_raised_by_the_client(server, proxy, ask):
    holder = occupy(server, "/hasty", name := f"holder-{next(numbers)}")
    stream = ask(proxy.url + "/hasty", "m")
    with pytest.raises(APIS[ask], match="waited too long") as raised:
        list(stream)
    holder.leave()
    server.line(name)
    error = raised.value.body.get("error", raised.value.body)
    assert (error["code"], error["retry_after_ms"] > 0) == ("queue_timeout", True)
