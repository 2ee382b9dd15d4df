"""The connections of DIMSE, through pynetdicom: a few associations to a PACS, each on a socket of its own."""

import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from dicomprep.checks import yes_or_no
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.sources.pacs.server import (
    CONNECT_SECONDS,
    CONNECTIONS,
    SILENT_SECONDS,
    Interrupted,
    NotOffered,
    Retrieval,
)

try:
    import pynetdicom
except ImportError as error:
    raise DicomprepError("A dimse:// URL needs pynetdicom. Install dicomprep with its dimse extra.") from error
from pynetdicom import AE, build_context, build_role, evt
from pynetdicom.association import Association

#: A SOP class, with the transfer syntax in which it is offered.
Offer = tuple[str, str]
OUR_TITLE = "DICOMPREP"
FIND, MOVE, GET = (f"1.2.840.10008.5.1.4.1.2.2.{number}" for number in (1, 2, 3))  # in the Study Root model
IMPLICIT = "1.2.840.10008.1.2"
#: The transfer syntaxes whose pixels aren't compressed, and those that compress them without loss.
PLAIN = (f"{IMPLICIT}.1", IMPLICIT, f"{IMPLICIT}.2", f"{IMPLICIT}.1.99")
LOSSLESS = (
    *(f"{IMPLICIT}.4.{number}" for number in (70, 57, 80, 90, 92, 110, 201, 202)),
    *(f"{IMPLICIT}.5", f"{IMPLICIT}.1.98", f"{IMPLICIT}.8.1"),
)
MOST_OFFERS = 125  #: besides those three, of the 128 presentation contexts that an association can have
PDU_BYTES = 128 << 10
_BLOCK = 1 << 20
LINGER = 0.5  # seconds for which an idle association is kept
LOOK_EVERY = 0.05  # seconds
SUCCESS, NOT_AUTHORISED = 0x0000, 0x0124
_PERMANENT = 1
#: Why an association is rejected, by the source and the reason (PS3.8 table 9-21).
_REJECTIONS = {
    (1, 2): "it doesn't know DICOM's application context",
    (1, 3): "it doesn't know our AE title",
    (1, 7): "that is not its AE title",
    (3, 1): "it is congested",
    (3, 2): "it has too many",
}

# Its log would hold the patients' IDs, and is formatted even when nobody reads it.
pynetdicom._config.LOG_HANDLER_LEVEL = "none"  # noqa: SLF001
pynetdicom._config.LOG_REQUEST_IDENTIFIERS = False  # noqa: SLF001
pynetdicom._config.LOG_RESPONSE_IDENTIFIERS = False  # noqa: SLF001


class Congested(Interrupted):
    """The PACS has rejected an association for the moment."""


class Peer(NamedTuple):
    """A PACS's address, and who we are to it."""

    name: str  #: its URL
    host: str
    port: int
    title: str
    our_title: str
    move_port: int | None
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any]) -> "Peer":
        """From a URL such as dimse://pacs.example:104/ARCHIVE, and the user's storage options."""
        try:
            parts = urlsplit(url)
            port = parts.port or 104
            if not parts.hostname or parts.query or parts.username or not parts.path.strip("/"):
                raise ValueError(url)
        except ValueError:
            raise SettingError(
                "A DIMSE URL must look like dimse://pacs.example:104/ARCHIVE, where ARCHIVE is the PACS's AE title. "
                "Ours is given as --storage aet=RESEARCH."
            ) from None
        titles = unquote(parts.path.strip("/")), str(options.get("aet", OUR_TITLE))
        for title in titles:
            if not (0 < len(title.strip()) <= 16 and title.isascii() and title.isprintable() and "\\" not in title):
                raise SettingError(f"An AE title has 1 to 16 plain characters and no backslash, unlike {title!r}.")
        move_port = options.get("move_port")
        if move_port is not None and not (str(move_port).isdecimal() and 0 < int(move_port) < 65536):
            raise SettingError(f"move_port must be a number from 1 to 65535, not {move_port!r}.")
        return cls(
            url, parts.hostname, port, titles[0].strip(), titles[1].strip(), move_port and int(move_port), options
        )

    def tls(self, listening: bool = False) -> ssl.SSLContext | None:
        """The settings of TLS, if it is used: for calling the PACS, or for being called by it."""
        authority, certificate, key = (self.options.get(name) for name in ("ca", "cert", "cert_key"))
        if not yes_or_no("tls", self.options.get("tls", bool(authority or certificate))):
            return None
        if listening and not certificate:
            raise SettingError("With TLS, a C-MOVE needs a certificate of ours. Give --storage cert=FILE.")
        purpose = ssl.Purpose.CLIENT_AUTH if listening else ssl.Purpose.SERVER_AUTH
        try:
            context = ssl.create_default_context(purpose, cafile=authority)
        except OSError as error:
            raise SettingError(
                f"Can't use the authority {authority}, which must be a PEM file: {cause(error)}."
            ) from None
        try:
            if certificate:
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise SettingError(
                f"Can't use the certificate {certificate} with the key in {key or certificate}: {cause(error)}. They "
                "must be PEM files that belong together, and the key must have no password."
            ) from None
        return context

    def what_it_must_know(self, address: str) -> str:
        """The sentence for the PACS's administrator."""
        port = f"port {self.move_port}" if self.move_port else "any port, such as 11112, since C-GET needs none"
        return (
            f"The PACS has to know the AE title {self.our_title} (--storage aet=) at the address {address}, "
            f"with {port} (--storage move_port=)."
        )


class Link:
    """The connection of one association, whichever side has opened it.

    It reads the socket in pynetdicom's place: in large blocks, and only as far as there is room for a file.

    Attributes:
        retrievals: Those whose files may come this way.
        failure: Why it was hung up, if that was our doing.
        heard: When something last came; infinity while it waits for room.
        heard_elsewhere: The same of the receiver of its C-MOVE, during which it may itself be silent.
    """

    def __init__(self, association: Association, retrievals: list[Retrieval]) -> None:
        self.association = association
        self.retrievals = retrievals
        self.failure: Exception | None = None
        self.heard = time.monotonic()
        self.heard_elsewhere: Callable[[], float] = lambda: 0.0
        self.offers: frozenset[tuple[Offer, bool]] = frozenset()
        self._room_in: Retrieval | None = None
        self._size = 0  # of the message that is arriving
        transport: Any = association.dul.socket
        self._socket: socket.socket = transport.socket
        self.address: str = self._socket.getsockname()[0]
        self._socket.settimeout(SILENT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        transport.recv = self._receive
        if association.is_requestor:
            keep_replies(association)
        association.bind(evt.EVT_C_STORE, self._store)
        association.bind(evt.EVT_DIMSE_RECV, self._end_message)
        association.bind(evt.EVT_CONN_CLOSE, self._free_room)
        association.bind(evt.EVT_CONN_CLOSE, lambda event: self._end_waiting())

    def _receive(self, length: int) -> bytes:
        self._size += length
        for retrieval in self.retrievals[:1]:
            self._room_in = retrieval
            self.heard = math.inf
            try:
                retrieval.inbox.make_room(self, self._size)
            except DicomprepError as failure:
                self.failure = failure
                raise ConnectionAbortedError from failure
            finally:
                self.heard = time.monotonic()
        blocks = []
        while length:
            if hasattr(socket, "TCP_QUICKACK"):  # or a server under Nagle's algorithm waits 40 ms for each file
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)
            if not (block := self._socket.recv(min(length, _BLOCK))):
                break
            blocks.append(block)
            length -= len(block)
            self.heard = time.monotonic()
        return b"".join(blocks)

    def _end_message(self, event: evt.Event) -> None:
        self._size = 0

    def _store(self, event: evt.Event) -> int:
        data = event.encoded_dataset()
        event.request.DataSet = None  # type: ignore[union-attr]  # or the file is held twice
        self.heard = math.inf
        try:
            return SUCCESS if any(one.take(data) for one in list(self.retrievals)) else NOT_AUTHORISED
        finally:
            self.heard = time.monotonic()
            self._free_room(event)

    def _free_room(self, event: evt.Event) -> None:
        if self._room_in:
            self._room_in.inbox.free_room(self)

    def hang_up(self) -> None:
        """Close the connection at once, at which pynetdicom's threads end."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self._end_waiting()

    def _end_waiting(self) -> None:
        """Wake the thread that waits for a reply. pynetdicom forgets to after a PDU that it can't use."""
        self.association.dimse.msg_queue.put((None, None))


class Associations:
    """The few associations to one PACS. One that is idle is used again, or soon released."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._tls = peer.tls()
        self._most = CONNECTIONS
        self._idle: list[Link] = []
        self._busy: set[Link] = set()
        self._opening = 0
        self._changed = threading.Condition()
        self._is_watched = False

    @contextmanager
    def one(self, offers: Sequence[Offer] = (), receiving: bool = False) -> Iterator[Link]:
        """An association that can search, and in which some kinds of file were offered: to be sent, or received."""
        link = self._take(offers, receiving)
        try:
            yield link
        except (KeyboardInterrupt, SystemExit):
            link.hang_up()
            raise
        except RuntimeError:  # pynetdicom's, where it has ended just now
            link.hang_up()
            raise Interrupted(f"{self._peer.name} has ended the association.") from None
        finally:
            link.retrievals.clear()
            link.heard = time.monotonic()
            with self._changed:
                self._busy.discard(link)
                if link.association.is_established and not link.failure:
                    self._idle.append(link)
                self._changed.notify_all()

    def _take(self, offers: Sequence[Offer], receiving: bool) -> Link:
        needed = frozenset((offer, receiving) for offer in offers)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: len(self._busy) + self._opening < self._most)
                self._idle = [link for link in self._idle if link.association.is_established]
                if link := next((link for link in self._idle if not needed or needed == link.offers), None):
                    self._idle.remove(link)
                    link.heard = time.monotonic()
                    self._busy.add(link)
                    return link
                self._opening += 1
                unfit = self._idle.pop(0) if self._idle else None
            try:
                if unfit:
                    unfit.association.release()
                if link := self._open(offers, receiving):
                    link.offers = needed
                    return link
            finally:
                with self._changed:
                    self._opening -= 1
                    self._changed.notify_all()

    def _open(self, offers: Sequence[Offer], receiving: bool) -> Link | None:
        """A new association; or None if the PACS allows no more than we have, which then take turns."""
        peer = self._peer
        links: list[Link] = []
        contexts = [build_context(*offer) for offer in (*((model, IMPLICIT) for model in (FIND, MOVE, GET)), *offers)]
        roles = [build_role(uid, scp_role=True) for uid in dict(offers) if receiving]
        try:
            association = entity_of(peer.our_title).associate(
                peer.host,
                peer.port,
                contexts,
                peer.title,
                PDU_BYTES,
                roles,  # type: ignore[arg-type]
                tls_args=(self._tls, peer.host) if self._tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, lambda event: links.append(Link(event.assoc, [])))],
            )
        except OSError as error:
            raise Interrupted(f"Can't reach {peer.name}: {cause(error)}.") from None
        if not links:
            raise self._unreachable()
        with self._changed:
            if association.is_established:
                self._busy.add(links[0])
                if not self._is_watched:
                    self._is_watched = True
                    threading.Thread(target=self._watch, daemon=True).start()
                return links[0]
            others = len(self._busy) + len(self._idle) + self._opening - 1
            if others and association.is_rejected and self._most > 1:
                self._most = min(others, self._most - 1)
                return None
        raise self._rejection(association, links[0].address)

    def _unreachable(self) -> DicomprepError:
        """pynetdicom doesn't say why it couldn't connect, so this connects once more to find out."""
        peer = self._peer
        try:
            with socket.create_connection((peer.host, peer.port), CONNECT_SECONDS) as plain:
                if self._tls:
                    self._tls.wrap_socket(plain, server_hostname=peer.host).close()
        except ssl.SSLCertVerificationError as error:
            mend = "For a private authority, give its certificate as --storage ca=FILE"
            if "mismatch" in error.verify_message:
                mend = "Write the host in the URL as the certificate names it"
            return DicomprepError(
                f"The certificate of {peer.name} isn't trusted: {error.verify_message.rstrip('.')}. {mend}."
            )
        except OSError as error:
            mend = "Check the host and the port" + ", and that it takes TLS there" * bool(self._tls)
            return Interrupted(f"Can't reach {peer.name}: {cause(error)}. {mend}.")
        return Interrupted(f"Can't reach {peer.name}.")

    def _rejection(self, association: Association, address: str) -> DicomprepError:
        peer = self._peer
        advice = f"It was called by the AE title {peer.title}, which ends the URL. {peer.what_it_must_know(address)}"
        reply: Any = association.acceptor.primitive
        if association.is_rejected:
            reason = _REJECTIONS.get((reply.result_source, reply.diagnostic), "it gives no reason")
            kind = DicomprepError if reply.result == _PERMANENT else Congested
            return kind(f"{peer.name} refuses the association: {reason}. {advice}")
        if association.rejected_contexts:
            return NotOffered(f"{peer.name} offers none of the services that were asked for. {advice}")
        secure = (
            "It may want a certificate of ours (--storage cert=FILE)"
            if self._tls
            else "It may want TLS (--storage ca=FILE)"
        )
        return Interrupted(
            f"{peer.name} ends the connection, or is silent, when asked for an association. {advice} {secure}."
        )

    def _watch(self) -> None:
        """Release the associations that stay idle, and hang up on those that stay silent."""
        while self._is_watched:
            time.sleep(LOOK_EVERY)
            now = time.monotonic()
            with self._changed:
                old = [link for link in self._idle if now - link.heard > LINGER]
                self._idle = [link for link in self._idle if link not in old]
                silent = [link for link in self._busy if now - max(link.heard, link.heard_elsewhere()) > SILENT_SECONDS]
                broken = [link for link in self._busy if not link.association.dul.is_alive()]
                is_needed = self._is_watched = bool(self._idle or self._busy)
            for link in silent:
                link.failure = Interrupted(f"{self._peer.name} has been silent for {SILENT_SECONDS} s.")
            for link in silent + broken:
                link.hang_up()
            for link in old:
                link.association.release()
            if not is_needed:
                return

    def close(self) -> None:
        """Release the idle associations, and hang up on the others."""
        with self._changed:
            idle, self._idle = self._idle, []
            busy = list(self._busy)
        for link in busy:
            link.hang_up()
        for link in idle:
            link.association.release()


def keep_replies(association: Association) -> None:
    """Keep an association's own thread from taking a reply for a request, and dropping it.

    pynetdicom pauses that thread for each request, but misses the moment if one follows closely on another. The thread
    is the only one that looks for a message without waiting.
    """
    messages: Any = association.dimse
    next_message = messages.get_msg
    messages.get_msg = lambda block=False: next_message(True) if block else (None, None)


def entity_of(title: str) -> AE:
    """Our application entity, with its time limits."""
    entity = AE(title)
    entity.connection_timeout = CONNECT_SECONDS
    entity.acse_timeout = 2 * CONNECT_SECONDS
    entity.dimse_timeout = None  # these would count the time that a large file takes; `Associations` watches instead
    entity.network_timeout = None
    return entity
