"""A small PACS on loopback that speaks DIMSE, and fails in the ways that a test asks for."""

import io
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import pydicom
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, build_context, evt, sop_class

from dicomprep.sources.pacs.associations import keep_replies
from tests.pacs.holdings import PROFILES, UIDS, Holdings

LEVELS = ("STUDY", "SERIES", "IMAGE")
FIND = sop_class.StudyRootQueryRetrieveInformationModelFind
GET = sop_class.StudyRootQueryRetrieveInformationModelGet
MOVE = sop_class.StudyRootQueryRetrieveInformationModelMove
CLASSES = [
    *(sop_class.CTImageStorage, sop_class.SecondaryCaptureImageStorage, sop_class.VLEndoscopicImageStorage),
    *(sop_class.ComprehensiveSRStorage, sop_class.SegmentationStorage),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class DimseServer(Holdings):
    """Set `fault` to a function of the event and the data sets, which gives those to send. A None among them fails."""

    def __init__(self, files, services):
        super().__init__(files)
        self.entity = AE("ARCHIVE")
        self.entity.require_called_aet = True
        for service in services:
            self.entity.add_supported_context(service)
        for uid in CLASSES:
            self.entity.add_supported_context(uid, ALL_TRANSFER_SYNTAXES, scu_role=True, scp_role=True)
        self.destinations = {"RESEARCH": free_port()}
        self.move_tls = None
        self.fault = lambda event, datasets: datasets
        self.store_status = lambda event: 0
        self.most_associations = 0

    def options(self, way):
        return {"aet": "RESEARCH"} | ({"move_port": self.destinations["RESEARCH"]} if way == "move" else {})

    def on_connect(self, event):
        event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if event.assoc.is_requestor:
            keep_replies(event.assoc)

    def on_established(self, event):
        callers = [one for one in self.entity.active_associations if one.is_acceptor and one.is_established]
        self.most_associations = max(self.most_associations, len(callers))

    def on_find(self, event):
        query = {element.keyword: str(element.value or "") for element in event.identifier}
        level = LEVELS.index(query["QueryRetrieveLevel"])
        if not all(map(query.get, UIDS[:level])) or set(query) & set(self.profile.refused):
            yield 0xA900, None
            return
        results = self.find(level, query)
        if level == 0 and len(results) > (self.profile.too_many or len(results)):
            status = pydicom.Dataset()
            status.update({"Status": 0xC000, "ErrorComment": "Request entity too large"})
            yield status, None
            return
        for result in results[: self.profile.cut]:
            identifier = pydicom.Dataset()
            identifier.SpecificCharacterSet = "ISO_IR 192"
            identifier.update({name: value for name, value in result.items() if name in query})
            yield 0xFF00, identifier

    def _datasets(self, event):
        uids = {name: str(event.identifier.get(name)) for name in UIDS if event.identifier.get(name)}
        return [pydicom.dcmread(io.BytesIO(data)) for _, data in self.within(uids)]

    def _send(self, event, datasets):
        for dataset in datasets:
            if dataset == "abort":
                event.assoc.abort(block=False)
                return
            self.sent += [dataset.SOPInstanceUID] if dataset else []
            yield 0xFF00, dataset or pydicom.Dataset({0x00080018: pydicom.DataElement(0x00080018, "UI", "9.9")})

    def on_get(self, event):
        datasets = self.fault(event, self._datasets(event))
        yield len(datasets)
        yield from self._send(event, datasets)

    def on_move(self, event):
        if (port := self.destinations.get(event.move_destination)) is None:
            yield None, None
            return
        kinds = {(one.SOPClassUID, one.file_meta.TransferSyntaxUID) for one in self._datasets(event)}
        settings = {"contexts": [build_context(*kind) for kind in kinds], "tls_args": self.move_tls}
        yield "127.0.0.1", port, settings | {"evt_handlers": [(evt.EVT_CONN_OPEN, self.on_connect)]}
        yield from self.on_get(event)

    def on_store(self, event):
        if not (status := self.store_status(event)):
            self.store(event.encoded_dataset())
        return status


@contextmanager
def serving(files=(), tls=None, profile="plain", services=(FIND, GET, MOVE), **changes):
    pacs = DimseServer(files, services)
    pacs.profile = replace(PROFILES[profile], **changes)
    handlers = [
        *((evt.EVT_C_FIND, pacs.on_find), (evt.EVT_C_GET, pacs.on_get), (evt.EVT_C_MOVE, pacs.on_move)),
        *((evt.EVT_C_STORE, pacs.on_store), (evt.EVT_CONN_OPEN, pacs.on_connect)),
        (evt.EVT_ESTABLISHED, pacs.on_established),
    ]
    server = pacs.entity.make_server(("127.0.0.1", 0), ssl_context=tls, evt_handlers=handlers)
    server.service_actions = lambda: None  # it would collect garbage
    pacs.entity._servers.append(server)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    pacs.url = f"dimse://127.0.0.1:{server.server_address[1]}/ARCHIVE"
    try:
        yield pacs
    finally:
        server.shutdown()
