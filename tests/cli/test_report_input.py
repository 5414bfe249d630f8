"""Logs as operators have them."""

import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from asgi_admission.cli import main
from asgi_admission.telemetry.reader import MAX_LINE

from .logs import abandoned, as_log, event, refused, request, started
from .terminal import Terminal

ENTRIES = [
    started(),
    request(1, request_id="007", tenant='a "b" c=d {é}', model="true"),
    refused("queue_full", at=2, tenant="12"),
    abandoned(at=3, tenant="null"),
    event("warning", 4, code="parser_failed", message="It could not be read."),
    event("evicted", 5, consumer="ollama", bytes_before=9, bytes_after=0, result="freed"),
    event("lease", 6, id="1", name="job", memory_bytes=5, outcome="granted"),
    event("stalled", 7, request_id="b", silent_ms=120000.0, disconnected=False),
]
VLLM = "\x1b[1;36m(APIServer pid=7)\x1b[0;0m "
STAMP = "2030-01-01T12:00:00.123456789Z"


def docker(text, stream="stderr"):
    return json.dumps({"log": text, "stream": stream, "time": STAMP})


def in_parts(line):
    return [line[start : start + 7] for start in range(0, len(line), 7)]


def google(line):
    """It takes the time out of a JSON line, and sorts the rest, whose numbers become floats."""
    if not line.startswith("{"):
        return json.dumps({"textPayload": line, "timestamp": STAMP})
    payload = json.loads(line, parse_int=float)
    timestamp = payload.pop("time").replace("Z", "000000Z")
    return json.dumps({"jsonPayload": payload, "timestamp": timestamp}, sort_keys=True)


WRAPPERS = {
    "bare": lambda line: line,
    "vllm": lambda line: VLLM + line,
    "coloured whole": lambda line: f"\x1b[32m{line}\x1b[0m",
    "logging": lambda line: f"2030-01-01 12:00:00,123 INFO {{worker 1}} asgi_admission: {line}",
    "json logging": lambda line: json.dumps({"time": STAMP, "level": "INFO", "message": line}),
    "journald": lambda line: f"Jan 01 12:00:00 box vllm[7]: {line}",
    "journald json": lambda line: json.dumps({"_PID": "7", "MESSAGE": line}),
    "journald bytes": lambda line: json.dumps({"MESSAGE": list((VLLM + line).encode())}),
    "timestamps": lambda line: f"server-1  | {STAMP} {line}",
    "docker": lambda line: docker(VLLM + line + "\n"),
    "docker parts": lambda line: "\n".join(map(docker, in_parts(line + "\n"))),
    "shipper": lambda line: json.dumps({"log": line, "stream": "stderr", "kubernetes": {}}),
    "loki": lambda line: json.dumps({"labels": {}, "line": line, "timestamp": STAMP}),
    "loki of cri": lambda line: json.dumps({"line": f"{STAMP} stderr F {line}"}),
    "logcli": lambda line: f'{STAMP} {{app="llm"}} {line}',
    "google": google,
    "google of logging": lambda line: json.dumps({"jsonPayload": {"message": line}}),
    "elasticsearch": lambda line: json.dumps({"_source": {"event": {}, "message": line}}),
    "splunk": lambda line: json.dumps({"preview": False, "result": {"_raw": line}}),
    "cri": lambda line: f"{STAMP} stderr F {line}",
    "grep of docker": lambda line: "/containers/1/1-json.log:7:" + docker(line + "\n"),
    "grep of docker parts": lambda line: "\n".join(
        f"1-json.log:{n}:{docker(part)}" for n, part in enumerate(in_parts(line + "\n"))
    ),
    "grep of cri parts": lambda line: (
        f"0.log:{STAMP} stderr P {line[:50]}\n0.log:{STAMP} stderr F {line[50:]}"
    ),
    "syslog of a shipper of docker": lambda line: (
        "Jan 01 12:00:00 box fluent[7]: " + json.dumps({"message": "a.log:" + docker(line + "\n")})
    ),
    "labels in json before docker": lambda line: '{"app":"llm"} ' + docker(line + "\n"),
    "prefix of google": lambda line: f"export.json:{google(line)}",
    "cri parts": lambda line: (
        "".join(f"{STAMP} stderr P {part}\n" for part in in_parts(line)) + f"{STAMP} stderr F"
    ),
}
ENCODINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "utf-16 appended": lambda text: text[:900].encode() + text[900:].encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: text.replace("\n", "\n \n").encode(),
    "truncated in place": lambda text: bytes(5000) + text.encode(),
}


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_no_wrapper_changes_the_figures(report, log_format):
    plain = report.json(ENTRIES)
    assert (plain["requests"], plain["input"]["skipped_lines"]) == (3, 0)
    assert [tenant["tenant"] for tenant in plain["tenants"]] == ["12", 'a "b" c=d {é}', "null"]
    for name, wrap in WRAPPERS.items():
        lines = as_log(ENTRIES, log_format).splitlines()
        assert report.json("".join(wrap(line) + "\n" for line in lines)) == plain, name


def test_no_encoding_changes_the_figures(report):
    plain = report.json(ENTRIES)
    for name, encode in ENCODINGS.items():
        assert report.json(encode(as_log(ENTRIES))) == plain, name
    rewritten = (json.dumps(entry, sort_keys=True, ensure_ascii=False) for entry in ENTRIES)
    assert report.json("\n".join(rewritten)) == plain


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_an_export_as_indented_json_is_read(report, log_format):
    plain = report.json(ENTRIES)
    export = [json.loads(google(line)) for line in as_log(ENTRIES, log_format).splitlines()]
    array = json.dumps(export, indent=2)
    assert report.json(array) == report.json(array.replace("\n", "\r\n")) == plain
    assert report.json(array.encode("utf-16")) == plain
    assert report.json("\n".join(json.dumps(entry, indent="\t") for entry in export)) == plain
    assert report.json("[\n" + ",\n".join(map(json.dumps, export)) + "\n]") == plain
    cut = report.json(array[:-30])
    assert (cut["requests"], cut["input"]["skipped_lines"]) == (3, 1)


def test_a_stray_brace_costs_no_entry(report):
    figures = report.json("{\n  'a': 1\n" + as_log(ENTRIES))
    assert (figures["requests"], figures["input"]["skipped_lines"]) == (3, 1)


@pytest.mark.parametrize("log_format", ["json", "text"])
@pytest.mark.parametrize("indent", [None, 2])
def test_one_large_document_gets_the_jq_line_that_splits_it(report, log_format, indent):
    values = [["1", line] for line in as_log(ENTRIES[:4], log_format).splitlines()]
    status, _, err = report.run(
        json.dumps({"data": {"result": [{"values": values}]}}, indent=indent)
    )
    assert (status, "jq -r '.data.result[].values[][1]'" in err) == (1, True)


def test_the_parts_of_two_streams_do_not_mix(report):
    line = as_log([request()])
    log = f"{STAMP} stderr P {line[:50]}\n{STAMP} stdout F noise\n{STAMP} stderr F {line[50:]}"
    figures = report.json(log, docker(line.rstrip()))
    assert (figures["requests"], figures["input"]["skipped_lines"]) == (2, 1)


def test_other_output_is_skipped_and_counted(report):
    quoted = as_log([request()]).rstrip()
    noise = [
        b'INFO:     127.0.0.1:5000 - "POST /v1/chat/completions HTTP/1.1" 200 OK',
        b'{"time":"2030-01-01T12:00:00Z","event":"request","user":"of another program"}',
        b'{"event":"started"}',
        b'{"MESSAGE":[1000,"x"]}',
        b'{"log":"x","stream":[]}',
        b'{"event":' * 5000 + b"}",
        b"[1, 2]",
        b"\xff\xfe\x00 binary",
        json.dumps({"prompt": quoted, "messages": json.loads(quoted)}).encode(),
        f"Received request: prompt: '{quoted}', params: none".encode(),
    ]
    log = as_log([request()]).encode() + b"\n".join(noise)
    figures = report.json(log)
    assert (figures["requests"], figures["input"]["skipped_lines"]) == (1, len(noise))
    assert f"skipped {len(noise)}" in report.text(log)


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_cut_line_is_skipped_and_spoils_no_other(report, log_format):
    line = as_log([request()], log_format)
    for cut in (30, line.index("total_ms") + 11):
        at_the_end = report.json(line + line[:cut])
        assert (at_the_end["requests"], at_the_end["input"]["skipped_lines"]) == (1, 1)
        run_on = report.json(line[:cut] + as_log([request(60)], log_format))
        assert (run_on["requests"], run_on["last_end"]) == (1, "2030-01-01T12:01:00Z")


def test_a_cut_gzip_file_gives_what_it_has(report):
    packed = gzip.compress(as_log([request(n) for n in range(300)]).encode())
    figures = report.json(packed[: len(packed) * 2 // 3])
    assert 100 < figures["requests"] < 300
    assert figures["input"]["damaged_files"][0].endswith("0.log")
    assert "cut short" in " ".join(report.text(packed[:-4]).split())


def test_a_huge_line_is_never_held(tmp_path, capfd):
    parts = f"{STAMP} stderr P {'x' * 16000}\n" * 1000 + f"{STAMP} stderr F\n"
    path = tmp_path / "huge.log"
    path.write_text("x" * 16 * MAX_LINE + "x\n" + parts + as_log([request()]))
    tracemalloc.start()
    try:
        main(["report", "--json", str(path)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    figures = json.loads(capfd.readouterr().out)
    assert (figures["requests"], figures["input"]["skipped_lines"]) == (1, 2)
    assert peak < 8 * MAX_LINE


def test_a_field_of_the_wrong_type_is_unknown(report):
    figures = report.json([request(total_ms="slow", tenant=5, completion_tokens=-1)])
    assert (figures["requests"], figures["input"]["lines_with_bad_fields"]) == (1, 1)
    assert (figures["total_ms"]["max"], figures["tokens"]["completion"]) == (None, None)
    assert figures["tokens"]["prompt"] == 10


@pytest.mark.parametrize(
    "value",
    [None, True, -1, 10**400, 1e308, float("nan"), "\ud800", [], {}, "0001-01-01T00:00:00+23:00"],
    ids=lambda value: ascii(value)[:10],
)
def test_no_value_in_any_field_breaks_it(report, value):
    log = [entry | {name: value} for entry in ENTRIES[:1] + ENTRIES[3:] for name in entry]
    assert report.json(log)["requests"] == len(request()) - 2  # all but `event` and `outcome`
    assert "Slowest" in report.text(log)
    assert report.json(log, options=["--request", "a"])["requests"] >= len(request()) - 3


def test_files_come_in_any_order_and_from_standard_input(report, monkeypatch, tmp_path):
    early, late = [started(policy="fair"), request(1)], [started(9000), request(9001)]
    in_order = report.json(early, late)
    assert (in_order["requests"], in_order["policy"]) == (2, "fifo")
    assert report.json(late, early) == in_order
    piped = io.BufferedReader(io.BytesIO(gzip.compress(as_log(early).encode())))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert report.json(late, options=["-", str(tmp_path / "0.log")]) == in_order


def test_what_cannot_be_read_is_named(report, tmp_path):
    for options, cause in ((["absent.log"], "absent.log: No such"), ([str(tmp_path)], "directory")):
        status, out, err = report.run(ENTRIES, options=options)
        assert (status, out, cause in err) == (2, "", True)


def test_a_file_with_no_entry_is_named_also_among_good_ones(report):
    packed = lzma.compress(as_log(ENTRIES).encode())
    status, _, err = report.run(packed)
    assert (status, "xzcat" in err) == (1, True)
    (name,) = report.json(ENTRIES, packed, "")["input"]["files_without_entries"]
    assert name.endswith("1.log")
    assert "1.log has no entry" in report.run(ENTRIES, packed, options=["--usage"])[2]


@pytest.mark.parametrize("name", ["first.jsonl", "first.txt", "second.jsonl", "second.txt"])
def test_the_log_of_each_release_is_read_whole(report, name):
    figures = report.json((Path(__file__).parent / "released" / name).read_text())
    assert figures["outcomes"] == {"completed": 1, "failed": 0, "disconnected": 1, "rejected": 1}
    assert [figures["tokens"][kind] for kind in ("prompt", "cached", "completion")] == [12, 8, 3]
    assert (figures["max_concurrent"], figures["classes"][0]["class"]) == (1, "default")
    assert (figures["input"]["skipped_lines"], figures["input"]["lines_with_bad_fields"]) == (0, 0)


def test_a_collectors_fields_do_not_stand_in_for_what_is_worked_out(report):
    figures = report.json([request(total_ms=None, running_ms=1e300, generating_ms=-1.0)])
    assert (figures["generation_ms"]["count"], figures["after_first_token_ms"]["count"]) == (0, 0)


def test_an_empty_log_is_no_error_but_a_foreign_one_is(report):
    assert report.json("")["requests"] == 0
    assert "0 requests" in report.text([started()])
    status, _, err = report.run("one\ntwo\n")
    assert (status, "no entry of the admission log in 2 lines" in err) == (1, True)


def test_only_json_works_without_rich(report, monkeypatch):
    for name in list(sys.modules):
        if name.startswith("rich.") or name == "asgi_admission.cli.drawing":
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "rich", None)
    assert report.json(ENTRIES)["requests"] == 3
    status, _, err = report.run(ENTRIES)
    assert (status, "report needs rich" in err, "[cli]" in err) == (2, True, True)


def test_a_terminal_gets_a_progress_bar_beside_clean_json(tmp_path):
    (tmp_path / "a.log").write_text(as_log(ENTRIES))
    with Terminal("report", "--json", tmp_path / "a.log", stdout=subprocess.PIPE) as terminal:
        assert "Reading" in terminal.read_until("%")
        assert json.load(terminal.process.stdout)["requests"] == 3
