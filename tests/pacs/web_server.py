"""A small DICOMweb server on loopback, which behaves as its profile says, and fails as a test asks."""

import json
import random
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pydicom

from tests.pacs.holdings import PROFILES, UIDS, Holdings

LEVELS = ("studies", "series", "instances")


class WebServer(ThreadingHTTPServer, Holdings):
    """Set `fault` to a function of the handler, which returns True once it has answered by itself."""

    def __init__(self, files):
        ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), Handler)
        Holdings.__init__(self, files)
        self.url = f"dicomweb+http://127.0.0.1:{self.server_port}/web"
        self.requests = []
        self.fault = lambda handler: False
        self.random = random.Random(0)

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", kind="application/dicom+json", length=None, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Type": kind, "Content_Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = bool(length)
        return True

    def send_files(self, files, end=b"--b--", length=None):
        parts = b"".join(b"--b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % data for _, data in files)
        self.server.sent += [values["SOPInstanceUID"] for values, _ in files]
        return self.answer(200, parts + end, 'multipart/related; type="application/dicom"; boundary="b"', length)

    def do_GET(self):
        url = urlsplit(self.path)
        names = list(map(unquote, url.path.split("/")[2:]))
        named = dict(zip(UIDS, names[1::2], strict=False))
        self.is_download = len(names) % 2 == 0
        self.files = self.server.within(named) if self.is_download else []
        self.server.requests.append((self.path, self.headers))
        if self.server.fault(self):
            return
        if not url.path.startswith("/web/"):
            self.answer(404)
        elif self.is_download:
            self.download(is_one=len(named) == 3)
        else:
            self.search(LEVELS.index(names[-1]), named, dict(parse_qsl(url.query)))

    def download(self, is_one):
        profile = self.server.profile
        if not self.files or not (is_one or profile.whole_series):
            self.answer(404)
        elif profile.multipart or not is_one:
            self.send_files(self.files)
        elif self.headers["Accept"].startswith("application/dicom"):
            self.server.sent.append(self.files[0][0]["SOPInstanceUID"])
            self.answer(200, self.files[0][1], "application/dicom")
        else:
            self.answer(406)

    def search(self, level, named, query):
        profile = self.server.profile
        limit = int(query.get("limit", 0))
        if len(named) < level and not profile.relational:
            return self.answer(404)
        if limit > (profile.highest_limit or limit) or set(query) & set(profile.refused):
            return self.answer(400)
        results = self.server.find(level, query | named)
        if level == 0 and len(results) > (profile.too_many or len(results)):
            return self.answer(413)
        results = results[: profile.cut]
        if profile.shuffles:
            self.server.random.shuffle(results)
        rest = results[int(query.get("offset", 0)) * profile.has_offset :]
        page = rest[: limit or profile.page]
        warning = f"299 test: There are {len(rest) - len(page)} additional results that can be requested"
        headers = {"Warning": warning} if profile.warns and len(page) < len(rest) else {}
        return self.answer(200, list(map(as_json, page)), **headers) if page else self.answer(profile.nothing)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.is_download = False
        self.server.requests.append((self.path, self.headers))
        if not self.server.fault(self):
            self.server.store(body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0])
            self.answer(200, {"00081199": {"Value": [{}]}})


def as_json(result):
    values = {name: value if isinstance(value, list) else [value] for name, value in result.items()}
    return {f"{pydicom.datadict.tag_for_keyword(name):08X}": {"Value": value} for name, value in values.items()}


@contextmanager
def serving(files=(), tls=None, profile="plain", **changes):
    with WebServer(files) as server:
        server.profile = replace(PROFILES[profile], **changes)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
