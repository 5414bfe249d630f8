"""A neighbour that holds real GPU memory until it is told to unload. It prints its port."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

held = [torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda")]


class Unload(BaseHTTPRequestHandler):
    def do_POST(self):
        held.clear()
        torch.cuda.empty_cache()
        self.send_response(204)
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Unload)
print(server.server_port, flush=True)
server.serve_forever()
