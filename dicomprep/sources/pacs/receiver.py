"""The port of ours to which a PACS sends the files of a C-MOVE."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from dicomprep.errors import DicomprepError, cause
from dicomprep.sources.pacs.associations import LINGER, LOOK_EVERY, LOSSLESS, PDU_BYTES, PLAIN, Link, Peer, entity_of
from dicomprep.sources.pacs.server import CONNECT_SECONDS, Retrieval

# isort: split
from pynetdicom import build_context, evt, sop_class  # after `associations`, which explains if it is missing
from pynetdicom.service_class import ServiceClass, StorageServiceClass
from pynetdicom.transport import AssociationServer

#: What to accept where a sender offers several syntaxes as one: the first that is in such a set, or else its first.
Preference = frozenset[str]
PREFERENCES = (frozenset(PLAIN + LOSSLESS), frozenset(PLAIN), Preference())


class Receiver:
    """One address and port. It is open only while a C-MOVE is under way."""

    def __init__(self, address: str, port: int) -> None:
        self._address = address, port
        self._retrievals: list[Retrieval] = []
        self._links: list[Link] = []
        self._changed = threading.Condition()
        self._server: AssociationServer | None = None
        self._preference = PREFERENCES[0]
        self.calls = 0  #: how often anybody has connected
        self.had_a_choice = False  #: a caller has offered syntaxes among which the preferences differ

    def heard(self) -> float:
        """When anything last came from any caller."""
        return max((link.heard for link in list(self._links)), default=0)

    @property
    def failure(self) -> Exception | None:
        """Why we have hung up on a sender, if we have."""
        return next((link.failure for link in self._links if link.failure), None)

    @contextmanager
    def expecting(self, retrieval: Retrieval, peer: Peer, preference: Preference) -> Iterator[None]:
        """A block in which the files of one retrieval are accepted.

        A caller doesn't say at first which retrieval it serves. So those with different preferences take turns.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._retrievals or preference == self._preference)
            self._preference = preference
            self._server = self._server or self._listen(peer)
            self._retrievals.append(retrieval)
        try:
            yield
        finally:
            with self._changed:
                self._retrievals.remove(retrieval)
                if not self._retrievals:
                    self._stop()
                    self._changed.notify_all()

    def _listen(self, peer: Peer) -> AssociationServer:
        entity = entity_of(peer.our_title)
        entity.require_called_aet = True
        entity.maximum_pdu_size = PDU_BYTES
        entity.add_supported_context(sop_class.Verification)  # type: ignore[attr-defined]
        handlers = [(evt.EVT_CONN_OPEN, self._connect), (evt.EVT_REQUESTED, self._accept_all_classes)]
        tls = peer.tls(listening=True)
        try:
            server = entity.make_server(self._address, ssl_context=tls, evt_handlers=handlers, server_class=_Listener)  # type: ignore[arg-type]
        except OSError as error:
            address, port = self._address
            raise DicomprepError(
                f"Can't listen on port {port} of {address} for the files of a C-MOVE: {cause(error)}. End the program "
                "that has that port, or choose another that the PACS knows, with --storage move_port=."
            ) from None
        threading.Thread(target=server.serve_forever, args=(LOOK_EVERY,), daemon=True).start()
        return server

    def _connect(self, event: evt.Event) -> None:
        self.calls += 1
        alive = [link for link in self._links if link.association.is_alive()]
        self._links = [*alive, Link(event.assoc, self._retrievals)]

    def _accept_all_classes(self, event: evt.Event) -> None:
        """Most senders offer the syntax that a file is stored in by itself, or first."""
        offered: dict[str, list[str]] = {}
        for context in event.assoc.requestor.requested_contexts:
            offered.setdefault(str(context.abstract_syntax), []).extend(context.transfer_syntax)
            self.had_a_choice |= len({_ranked(context.transfer_syntax, one)[0] for one in PREFERENCES}) > 1
        for kind in offered:
            if sop_class.uid_to_service_class(kind) is ServiceClass:  # a retired or a private one
                sop_class.register_uid(kind, f"Storage{kind.encode().hex()}", StorageServiceClass)
        contexts = [build_context(kind, _ranked(syntaxes, self._preference)) for kind, syntaxes in offered.items()]
        event.assoc.acceptor.supported_contexts = contexts

    def _stop(self) -> None:
        assert self._server is not None
        self._server.shutdown()
        self._server = None
        links, self._links = self._links, []
        for link in links:
            link.association.join(LINGER)  # the PACS may be about to release it
            link.hang_up()


class _Listener(AssociationServer):
    """pynetdicom's server, but with a limit on the time that a caller may take for the handshake of TLS."""

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        assert self.socket is not None
        caller, address = self.socket.accept()
        caller.settimeout(CONNECT_SECONDS)
        return self.ssl_context.wrap_socket(caller, server_side=True) if self.ssl_context else caller, address

    def service_actions(self) -> None:
        """Nothing. pynetdicom would collect all garbage every few seconds."""

    def shutdown(self) -> None:
        assert self.socket is not None
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which wakes its thread
        super(AssociationServer, self).shutdown()
        self.server_close()


@cache
def receiver_at(address: str, port: int) -> Receiver:
    """The one receiver that this process has for a port."""
    return Receiver(address, port)


def _ranked(syntaxes: Sequence[str], preference: Preference) -> list[str]:
    return sorted(syntaxes, key=lambda syntax: syntax not in preference)
