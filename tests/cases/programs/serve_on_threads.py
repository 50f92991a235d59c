"""A threaded server on loopback, with its own clients. With the argument `keep`, it leaks."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model, activations = torch.nn.Linear(64, 1024).to(device), []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        with torch.no_grad():
            hidden = model(torch.ones(16, 64, device=device))  # origin
        if sys.argv[1] == "keep":
            activations.append(hidden)
        self.send_response_only(204)
        self.end_headers()


def ask(_):
    connection = HTTPConnection(*server.server_address)
    while time.monotonic() < end:
        connection.request("GET", "/")
        connection.getresponse().read()
        time.sleep(0.01)


model(torch.ones(16, 64, device=device))
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
end = time.monotonic() + float((sys.argv[2:] or [13])[0])
print("ready", flush=True)
with ThreadPoolExecutor(4) as clients:
    list(clients.map(ask, range(4)))
print("served")
