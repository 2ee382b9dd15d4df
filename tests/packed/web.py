"""A plain web server on loopback, without listings, which counts what it sends and can be slow or fail."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Web(ThreadingHTTPServer):
    """`fault` is given a file's name and bytes, and returns the bytes to send. All connections share the `rate`."""

    def __init__(self, folder, rate=None, delay=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.rate = rate
        self.delay = delay
        self.fault = lambda name, data: data
        self.sent = []  # names and sizes
        self.free_at = 0
        self.link = threading.Lock()

    @property
    def chunks(self):
        return [name for name, _ in self.sent if name.startswith("chunk-")]

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        web = self.server
        time.sleep(web.delay)
        path = web.folder / self.path.lstrip("/")
        if not path.is_file():
            return self.send_error(404)
        whole = path.read_bytes()
        data = web.fault(path.name, whole)
        web.sent.append((path.name, len(data)))
        self.send_response(200)
        self.send_header("Content-Length", len(whole))
        self.end_headers()
        self.close_connection = len(data) < len(whole)
        for start in range(0, len(data), 1 << 17):
            block = data[start : start + (1 << 17)]
            if web.rate:
                with web.link:
                    web.free_at = due = max(web.free_at, time.monotonic() - 0.005) + len(block) / web.rate
                time.sleep(max(due - time.monotonic(), 0))
            self.wfile.write(block)


@contextmanager
def serving(folder, **settings):
    with Web(folder, **settings) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.shutdown()
