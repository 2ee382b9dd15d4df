"""A PACS through DIMSE (PS3.4 annexes B and C): C-FIND finds, C-GET or C-MOVE retrieves, and C-STORE stores."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial

from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VR

from dicomprep.checks import one_of
from dicomprep.errors import DicomprepError
from dicomprep.retries import retrying
from dicomprep.sources.base import Access
from dicomprep.sources.pacs.associations import (
    FIND,
    GET,
    IMPLICIT,
    LOSSLESS,
    MOST_OFFERS,
    MOVE,
    NOT_AUTHORISED,
    PLAIN,
    SUCCESS,
    Associations,
    Congested,
    Link,
    Offer,
    Peer,
)
from dicomprep.sources.pacs.receiver import PREFERENCES, receiver_at
from dicomprep.sources.pacs.server import (
    CONNECTIONS,
    INSTANCE,
    RETURN_KEYS,
    SERIES,
    STUDY,
    Answer,
    BadQuery,
    Found,
    Interrupted,
    NotOffered,
    Query,
    Quirk,
    Refused,
    RequestFailed,
    Retrieval,
    patiently,
    store_refusal,
    store_status,
)
from dicomprep.urls import PACS_OPTIONS

_LEVEL_NAMES = {STUDY: "STUDY", SERIES: "SERIES", INSTANCE: "IMAGE"}
#: The return keys that a server may not know (PS3.4 C.6.2.1).
_OPTIONAL = re.compile("NumberOf|SOPClassUID")
_PENDING = (0xFF00, 0xFF01)
_TOO_MANY = (0xA700, 0xB001, 0xFE00)  # how servers end a search at their limit
_TOO_LARGE = re.compile("too (large|many)", re.IGNORECASE)  # dcm4chee says so only in a comment
_UNKNOWN_DESTINATION = 0xA801
_FOR_FRAMES = (*LOSSLESS, *(f"1.2.840.10008.1.2.4.{number}" for number in (50, 51, 81, 91, 93, 111, 112, 203)))
_WITHOUT_FRAMES = re.compile("SR Storage|Document|Presentation State|Waveform|Encapsulated|Plan |Record|Structure Set")
_WITH_VIDEO = re.compile("Video|Multi-frame|Angiographic|Radiofluoroscopic")
#: By modality, the names of its usual SOP classes, for a server that doesn't say which class an instance has.
_CLASS_NAMES = {
    "CR": "Computed Radiography|Digital X-Ray",
    "DX": "Digital X-Ray|Computed Radiography",
    "MG": "Mammography X-Ray|Breast",
    "PT": "Positron|PET Image",
    "NM": "Nuclear Medicine",
    "US": "Ultrasound|US Volume",
    "XA": "Angiographic|XA Image",
    "RF": "Radiofluoroscopic|XRF Image",
    "SEG": "Segmentation",
    "RTSTRUCT": "RT Structure Set",
    "RTDOSE": "RT Dose",
    "RTIMAGE": "RT Image",
    "PR": "Presentation State",
    "KO": "Key Object",
}


class DimseServer:
    """A PACS that speaks DIMSE, in the Study Root model.

    Args:
        root: Such as dimse://pacs.example:104/ARCHIVE.
        access: Has the options `aet`, `move_port`, `tls`, `ca`, `cert` and `cert_key`.
    """

    def __init__(self, root: str, access: Access) -> None:
        for name in () if access.has_a_store else access.options:  # a mistyped one could leave TLS off
            one_of("A storage option", name, ("tls", *PACS_OPTIONS))
        self.name = root
        self._peer = Peer.parse(root, access.options)
        self._associations = Associations(self._peer)
        self._refuses_optional_keys = Quirk()
        self._has_replied = False
        self._unknown_to_it: str | None = None  # the sign, if any, that it doesn't know us, so that all will fail
        self._never_sent: set[str] = set()  # the series for whose C-MOVE it didn't connect to us
        self._modalities: dict[str, str] = {}  # by series
        self._classes: dict[str, frozenset[str]] = {}  # by series; with "" if the server doesn't say
        self._last_guess: list[Offer] = []  # the offers that last got such a file

    def check(self) -> None:
        """A server that only stores files accepts none of the services of a search, but has let us in."""
        if self._unknown_to_it:
            raise DicomprepError(self._unknown_to_it)

        def associate() -> None:
            with suppress(NotOffered), self._associations.one():
                pass

        retrying(associate, lambda error: isinstance(error, Congested))

    def close(self) -> None:
        self._associations.close()

    def _require(self, link: Link, model: str, service: str) -> None:
        """Raise unless the PACS has accepted a service."""
        if not any(context.abstract_syntax == model for context in link.association.accepted_contexts):
            mend = {GET: " Ask by C-MOVE, with --storage move_port=PORT.", MOVE: " Without move_port, C-GET is used."}
            raise NotOffered(
                f"{self.name} doesn't offer us {service} in the Study Root model.{mend.get(model, '')} "
                + self._peer.what_it_must_know(link.address)
            )

    def _status(self, link: Link, reply: Dataset) -> int:
        """The status of a reply. pynetdicom gives an empty one where the association has ended."""
        if "Status" not in reply:
            # Orthanc, for one, lets anybody in, and then aborts at a stranger's first request.
            advice = "" if self._has_replied else f" {self._peer.what_it_must_know(link.address)}"
            link.failure = link.failure or Interrupted(f"{self.name} has aborted the association.{advice}")
            if not self._has_replied:
                self._unknown_to_it = str(link.failure)
            raise link.failure
        self._has_replied = True
        self._unknown_to_it = None
        return int(reply.Status)

    # Finding

    def shows_a_study(self) -> bool:
        with self._associations.one() as link:
            self._require(link, FIND, "C-FIND")
            reply, _ = next(link.association.send_c_find(_identifier(STUDY, {STUDY: ""}), FIND))
            is_pending = self._status(link, reply) in _PENDING
            if is_pending:  # the rest may be the whole archive
                link.failure = Interrupted("The search was ended.")
                link.hang_up()
        return is_pending or _is_cut(reply)

    def find(self, level: str, query: Query, expected: int | None = None) -> Answer:
        try:
            answer = patiently(partial(self._find, level, query, not self._refuses_optional_keys))
        except BadQuery:
            answer = patiently(partial(self._find, level, query, False))
            self._refuses_optional_keys.note()
        if level == SERIES:
            self._modalities |= {series: found["Modality"] for series, found in answer.found.items()}
        if level == INSTANCE:
            classes = {found["SOPClassUID"] for found in answer.found.values()}
            self._classes[query[SERIES]] = self._classes.get(query[SERIES], frozenset()) | classes
        return answer

    def _find(self, level: str, query: Query, with_optional_keys: bool) -> Answer:
        tags = RETURN_KEYS[level]
        asked = {key: "" for key in tags if with_optional_keys or not _OPTIONAL.match(key)}
        found: dict[str, Found] = {}
        with self._associations.one() as link:
            self._require(link, FIND, "C-FIND")
            replies = list(link.association.send_c_find(_identifier(level, asked | dict(query)), FIND))
            status = self._status(link, replies[-1][0])
        for _, identifier in replies[:-1]:
            result = {key: _text(identifier, tag) for key, tag in tags.items()} if identifier is not None else {}
            if not result.get(level):
                raise Refused(f"{self.name} answers a search with a result that has no UID.")
            found[result[level]] = result
        if status != SUCCESS and not _is_cut(replies[-1][0]):
            kind = Refused if status == NOT_AUTHORISED else BadQuery
            raise kind(f"{self.name} refuses a search with {_described(replies[-1][0])}.")
        return Answer(found, is_cut=status != SUCCESS)

    # Retrieving

    def retrieve(self, retrieval: Retrieval) -> None:
        keys = {STUDY: retrieval.study, SERIES: retrieval.series}
        if retrieval.instance:
            identifier = _identifier(INSTANCE, keys | {INSTANCE: retrieval.instance})
        else:
            identifier = _identifier(SERIES, keys)
        if self._peer.move_port:
            self._move(retrieval, identifier, self._peer.move_port)
        else:
            self._get(retrieval, identifier)

    def _move(self, retrieval: Retrieval, identifier: Dataset, port: int) -> None:
        """A PACS may leave the choice of a syntax to us, and be unable to convert. Then each choice is tried."""
        for preference in PREFERENCES:
            with self._associations.one() as link:
                self._require(link, MOVE, "C-MOVE")
                receiver = receiver_at(link.address, port)
                link.heard_elsewhere = receiver.heard
                with receiver.expecting(retrieval, self._peer, preference):
                    calls = receiver.calls
                    reply = _last(link.association.send_c_move(identifier, self._peer.our_title, MOVE))
                    failure = receiver.failure
                advice = self._peer.what_it_must_know(link.address)
                if self._status(link, reply) == _UNKNOWN_DESTINATION:
                    raise DicomprepError(f"{self.name} doesn't know where to send the files of a C-MOVE. {advice}")
            if not (problem := self._shortfall(reply, "C-MOVE")):
                return
            if receiver.calls == calls:
                problem = type(problem)(f"{problem} It never connected to us. {advice}")
                self._never_sent.add(retrieval.series)
                if not calls and len(self._never_sent) >= CONNECTIONS:
                    raise DicomprepError(str(problem))
                raise problem
            if failure or not (retrieval.instance and receiver.had_a_choice):
                break
        assert problem is not None
        raise failure or problem

    def _get(self, retrieval: Retrieval, identifier: Dataset) -> None:
        """A PACS can send only what was offered, so a single instance is asked for until the right offers were made."""
        problem = None
        for offers in _also_compressed_alone(self._offers_for(retrieval)):
            with self._associations.one(offers, receiving=True) as link:
                self._require(link, GET, "C-GET")
                link.retrievals.append(retrieval)
                reply = _last(link.association.send_c_get(identifier, GET))
                self._status(link, reply)
            if not (problem := self._shortfall(reply, "C-GET")):
                self._last_guess = offers
                return
            if not retrieval.instance:
                break
        assert problem is not None
        raise problem

    def _offers_for(self, retrieval: Retrieval) -> Iterator[list[Offer]]:
        """Sets of offers to try, each for one association, the likeliest first.

        Each syntax is offered by itself, so that the PACS can choose the one that a file is stored in.
        """
        within = {STUDY: retrieval.study, SERIES: retrieval.series}
        if retrieval.series not in self._classes:
            self.find(INSTANCE, within)
        classes = self._classes[retrieval.series]
        if classes and "" not in classes:
            yield from _in_sets(sorted(classes))
            return
        if retrieval.series not in self._modalities:
            self.find(SERIES, within)
        if retrieval.instance and self._last_guess:
            yield self._last_guess
        yield from _in_sets(_likely_classes(self._modalities.get(retrieval.series, "")))

    def _shortfall(self, reply: Dataset, service: str) -> RequestFailed | None:
        """The error for a retrieval whose last reply says that not all was sent, or None."""
        sent = sum(reply.get(f"NumberOf{kind}Suboperations") or 0 for kind in ("Completed", "Warning"))
        failed = reply.get("NumberOfFailedSuboperations") or 0
        if failed:
            return Interrupted(f"The {service} of {self.name} has sent {sent:,} of {sent + failed:,} files.")
        if reply.Status == SUCCESS or (reply.Status >> 12 == 0xB and sent):
            return None
        kind = Interrupted if reply.Status >> 8 in (0xA7, 0xFE) else Refused
        return kind(f"{self.name} ends a {service} with {_described(reply)}.")

    # Storing

    def store(self, file: Dataset) -> list[str]:
        syntaxes = dict.fromkeys((file.file_meta.TransferSyntaxUID, IMPLICIT))
        with self._associations.one([(file.SOPClassUID, syntax) for syntax in syntaxes]) as link:
            if not any(context.abstract_syntax == file.SOPClassUID for context in link.association.accepted_contexts):
                raise Refused(f"it doesn't take {file.SOPClassUID.name} from the AE title {self._peer.our_title}")
            status = self._status(link, link.association.send_c_store(file))
        if status != SUCCESS and status >> 12 != 0xB:
            raise store_refusal(status)
        return [store_status(status)] if status else []


def _identifier(level: str, keys: Query) -> Dataset:
    """The data set of a request. The values are sent as they are, whether or not they are valid."""
    identifier = Dataset()
    text = "".join(keys.values())
    if not text.isascii():
        identifier.SpecificCharacterSet = "ISO_IR 100" if max(text) <= "\xff" else "ISO_IR 192"
    for keyword, value in {"QueryRetrieveLevel": _LEVEL_NAMES[level], **keys}.items():
        identifier.add(DataElement(keyword, dictionary_VR(keyword), value or None, validation_mode=config.IGNORE))
    return identifier


def _text(identifier: Dataset, tag: int) -> str:
    """An attribute of a result, with a backslash between several values, or "" if it has none."""
    if tag not in identifier:
        return ""
    value = identifier.get_item(tag).value
    if isinstance(value, bytes) and value.isascii() and b"\x1b" not in value:
        return value.decode().strip(" \0")
    return str(identifier[tag].value or "").strip()


def _last(replies: Iterable[tuple[Dataset, Dataset | None]]) -> Dataset:
    """The reply that ends a retrieval, after those that only count its files."""
    return [reply for reply, _ in replies if reply.get("Status") not in _PENDING][-1]


def _is_cut(reply: Dataset) -> bool:
    """Whether the last reply to a search says that there were too many results."""
    return reply.Status in _TOO_MANY or bool(_TOO_LARGE.search(reply.get("ErrorComment") or ""))


def _described(reply: Dataset) -> str:
    comment = f" ({reply.ErrorComment})" if reply.get("ErrorComment") else ""
    return f"the status {reply.Status:04X}{comment}"


@cache
def _storage_classes() -> dict[str, str]:
    """The names of the standard's classes of stored objects, by UID."""
    classes = {
        value: value.name for value in vars(uid).values() if isinstance(value, uid.UID) and value.type == "SOP Class"
    }
    retired = {
        f"1.2.840.10008.5.1.4.1.1.{number}": uid.UID(f"1.2.840.10008.5.1.4.1.1.{number}").name for number in (3, 5, 6)
    }
    return {value: name for value, name in (classes | retired).items() if "Storage" in name and "Directory" not in name}


def _likely_classes(modality: str) -> list[str]:
    """All storage classes: those of a modality, then secondary captures, then other images, and then the rest."""
    pattern = _CLASS_NAMES.get(modality) or rf"\b{re.escape(modality)} (Image|Storage)"
    patterns = [pattern, "^Secondary Capture", "Secondary Capture", "Image"]
    names = _storage_classes()
    return sorted(names, key=lambda value: [not re.search(pattern, names[value]) for pattern in patterns])


def _also_compressed_alone(sets: Iterable[list[Offer]]) -> Iterator[list[Offer]]:
    """Each set, and then only its compressed syntaxes. DCMTK takes the first offer of a class, whatever the file."""
    for offers in sets:
        yield offers
        compressed = [offer for offer in offers if offer[1] not in PLAIN]
        if 0 < len(compressed) < len(offers):
            yield compressed


def _in_sets(classes: Collection[str]) -> Iterator[list[Offer]]:
    """The offers of some classes in every syntax that they may be stored in, as many at a time as can be made."""
    offers: list[Offer] = []
    for value in classes:
        name = uid.UID(value).name
        syntaxes = [*PLAIN, *(() if _WITHOUT_FRAMES.search(name) else _FOR_FRAMES)]
        syntaxes += uid.MPEGTransferSyntaxes if _WITH_VIDEO.search(name) else []
        if len(offers) + len(syntaxes) > MOST_OFFERS:
            yield offers
            offers = []
        offers += [(value, syntax) for syntax in syntaxes]
    yield offers
