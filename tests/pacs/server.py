"""A small DICOMweb server on loopback, which fails in the ways that a test asks for."""

import fnmatch
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pydicom

from tests.builders import ct_slice
from tests.common import noise

UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
LEVELS = ("studies", "series", "instances")
TOLD = ("PatientID", "StudyDate", UIDS[0]), ("Modality", UIDS[1]), UIDS[2:]


def series(study, slices=3, number=1, first=0, **elements):
    """The files of a CT series. Each study has a patient and a day of its own."""
    usual = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "PatientID": f"P{study:03d}",
        "StudyDate": f"{2000 + study}0131",
        "StudyInstanceUID": f"1.{study}",
        "SeriesInstanceUID": f"1.{study}.{number}",
        "FrameOfReferenceUID": f"3.{study}",
    }
    uids = {z: f"1.{study}.{number}.{z}" for z in range(first, first + slices)}
    return [
        ct_slice(noise([study, number, z], (12, 16)), z, SOPInstanceUID=uid, **usual | elements)
        for z, uid in uids.items()
    ]


class Server(ThreadingHTTPServer):
    """Set `fault` to a function of the handler, which returns True once it has answered by itself."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"dicomweb+http://127.0.0.1:{self.server_port}/web"
        self.files = {}
        self.requests = []
        self.sent = []  # the UIDs of the files
        self.fault = lambda handler: False
        self.cut = None  # answers end there, in silence
        self.page = None
        self.ignored = ()  # keys
        self.add(files)

    def add(self, files):
        for data in files:
            header = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
            self.files[header.SOPInstanceUID] = (
                {name: str(header.get(name) or "") for own in TOLD for name in own},
                data,
            )

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


def matches(value, key, pattern):
    if key != "StudyDate":
        return fnmatch.fnmatchcase(value, pattern)
    low, _, high = pattern.partition("-")
    return bool(value) and low <= value <= (high or "9")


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
        names = url.path.split("/")[2:]
        named = dict(zip(UIDS, names[1::2], strict=False))
        self.files = [own for own in self.server.files.values() if named.items() <= own[0].items()]
        self.is_download = len(names) % 2 == 0
        self.server.requests.append((self.path, self.headers))
        if self.server.fault(self):
            return
        if not url.path.startswith("/web/"):
            self.answer(404)
        elif self.is_download:
            self.send_files(self.files)
        else:
            self.search(LEVELS.index(names[-1]), dict(parse_qsl(url.query)))

    def search(self, level, query):
        server = self.server
        told = [name for own in TOLD[: level + 1] for name in own]
        keys = [key for key in query if key in told and key not in server.ignored]
        groups = {}
        for values, _ in self.files:
            if all(matches(values[key], key, query[key]) for key in keys):
                groups.setdefault(values[UIDS[level]], []).append(values)
        answers = []
        start = int(query.get("offset", 0))
        for own in list(groups.values())[: server.cut][start : start + (server.page or int(query["limit"]))]:
            counts = [("00201206", len({values[UIDS[1]] for values in own})), ("00201209", len(own))][level : level + 1]
            pairs = [(f"{pydicom.tag.Tag(name):08X}", own[0][name]) for name in told if own[0][name]]
            answers.append({tag: {"Value": [value]} for tag, value in pairs + counts})
        self.answer(200, answers) if answers else self.answer(204)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.is_download = False
        self.server.requests.append((self.path, self.headers))
        if not self.server.fault(self):
            self.server.add([body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0]])
            self.answer(200, {"00081199": {"Value": [{}]}})


@contextmanager
def serving(files=(), tls=None):
    with Server(files) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
