"""A consumer in a process of its own: it speaks as `http`, ComfyUI, Ollama and vLLM do.

For each line `FAMILY FOLDER` of its input it forks one, which is far cheaper than an interpreter.
That one obeys FOLDER/state.json, notes each request in FOLDER/requests, and prints its PID, its
port and the PID that "holds" its memory. The families are plain, child and forked.
"""

import json
import os
import signal
import socketserver
import sys
import threading
import time
from pathlib import Path


def change(**changes):
    state = json.loads((FOLDER / "state.json").read_text())
    (FOLDER / "next.json").write_text(json.dumps(state | changes))
    (FOLDER / "next.json").replace(FOLDER / "state.json")


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if not (line := self.rfile.readline().decode()):
            return
        method, path, _ = line.split()
        headers = {}
        while header := self.rfile.readline().decode().strip():
            name, _, value = header.partition(": ")
            headers[name.lower()] = value
        body = json.loads(self.rfile.read(int(headers.get("content-length", 0))) or "null")
        with (FOLDER / "requests").open("a") as notes:
            notes.write(json.dumps([method, path, body, headers.get("authorization")]) + "\n")
        state = json.loads((FOLDER / "state.json").read_text())
        if path.startswith("/sleep"):
            (FOLDER / "sleep_headers").write_text(json.dumps(headers))
        manner = state["on_unload" if method == "POST" else "on_get"]
        if method == "POST" and manner in ("obey", "obey_and_hang"):
            threading.Timer(state["delay"], change, kwargs={"holds": state["keeps"]}).start()
        if manner in ("hang", "obey_and_hang"):
            self.rfile.read()
        elif manner == "exit":
            os._exit(0)
        elif manner == "drip":
            self.drip()
        elif manner == "redirect":
            self.reply(307, "", f"location: {path}\r\n")
        elif manner == "error":
            self.reply(500, "false")
        elif path == "/is_sleeping" and state["asleep"] is None:
            self.reply(404, "{}")
        elif manner == "nonsense":
            self.reply(200, '{"hello": 1}')
        else:
            self.reply(200, "{}" if method == "POST" else self.answer(path, state))

    def answer(self, path, state):
        if path == "/queue":
            return json.dumps({"queue_running": [], "queue_pending": []} | state["queue"])
        if path == "/metrics":
            return state["metrics"]
        if path == "/is_sleeping":
            return json.dumps({"is_sleeping": state["asleep"]})
        if path == "/api/ps":
            model = {"name": "big", "size_vram": state["holds"], "expires_at": state["expires_at"]}
            on_cpu = {"name": "on-cpu", "size": 999, "size_vram": 0}
            return json.dumps({"models": [model, on_cpu] if state["holds"] else [on_cpu]})
        return state["busy"] if isinstance(state["busy"], str) else json.dumps(state["busy"])

    def reply(self, status, body, headers=""):
        head = f"HTTP/1.1 {status} X\r\n{headers}content-length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())

    def drip(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nx-slow: ")
        while True:
            self.wfile.write(b".")
            time.sleep(0.01)


def wait_for_the_end():
    """Of the test's process, however that ends."""
    os.read(LIFELINE, 1)
    os._exit(0)


def descendant(generations):
    """Forks a line of processes that only wait, and gives the last one's PID."""
    reader, writer = os.pipe()
    if os.fork():
        return int(os.read(reader, 20))
    for _ in range(generations - 1):
        if os.fork():
            break
    else:
        os.write(writer, str(os.getpid()).encode())
    return wait_for_the_end()


def serve(family):
    os.setsid()
    holder = descendant(2) if family == "child" else os.getpid()
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    if family == "forked":  # workers that share the socket, of which the first holds the memory
        holder, _ = descendant(1), descendant(1)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(os.getpid(), server.server_address[1], holder, flush=True)
    wait_for_the_end()


signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none stays a zombie
LIFELINE, held_open = os.pipe()
for line in sys.stdin:
    family, folder = line.rstrip("\n").split(" ", 1)
    FOLDER = Path(folder)
    if not os.fork():
        os.close(held_open)
        serve(family)
