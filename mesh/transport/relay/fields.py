"""Header blocks, checked (RFC 9113, 8.2 and 8.3) and sorted into the hop's and the call's."""

import re
from functools import lru_cache

from msgspec import Struct

from mesh.transport.calls import Metadata
from mesh.transport.relay.compression import FIELD_OVERHEAD_BYTES, Decoder, Field
from mesh.transport.wire import CONNECTION_HEADERS, MAX_HEADER_BYTES, TRANSPORT_HEADERS

REQUEST_PSEUDO = frozenset({":method", ":scheme", ":path", ":authority"})
RESPONSE_PSEUDO = frozenset({":status"})

_CACHED_BLOCKS = 64
_CACHED_BYTES = 2048

_TOKEN = re.compile(r"[0-9a-z!#$%&'*+.^_`|~-]{1,255}")
# The RFC also forbids space at either end, but grpcio sends status messages that have it.
_BAD_VALUE = re.compile(r"[\0\r\n]")


class Fields(Struct, frozen=True, gc=False):
    control: dict[str, str]  # pseudo-headers and transport headers
    metadata: Metadata = ()
    has_pseudo: bool = False


MALFORMED = Fields({})
TOO_LARGE = Fields({})


class FieldReader:
    """Reads one connection's blocks. Most repeat an earlier one, and cost one look-up."""

    def __init__(self, pseudo: frozenset[str]) -> None:
        self._pseudo = pseudo
        self._decoder = Decoder()
        self._seen: dict[bytes, Fields] = {}

    def read(self, block: bytes) -> Fields:
        fields = self._seen.get(block)
        if fields is None:
            version = self._decoder.version
            fields = self._sort(self._decoder.decode(block))
            if version != self._decoder.version or len(self._seen) >= _CACHED_BLOCKS:
                self._seen.clear()
            elif len(block) <= _CACHED_BYTES:
                self._seen[block] = fields
        return fields

    def _sort(self, fields: list[Field]) -> Fields:
        control: dict[str, str] = {}
        metadata = []
        pseudo, pseudo_count, size = self._pseudo, 0, 0
        for position, field in enumerate(fields):
            name, value = field
            size += len(name) + len(value) + FIELD_OVERHEAD_BYTES
            if size > MAX_HEADER_BYTES:
                return TOO_LARGE
            if not value.isprintable() and _BAD_VALUE.search(value):
                return MALFORMED
            if name in pseudo:
                if position != pseudo_count or name in control:
                    return MALFORMED
                pseudo_count += 1
                control[name] = value
            elif name in TRANSPORT_HEADERS:
                if name in CONNECTION_HEADERS or (name == "te" and value != "trailers"):
                    return MALFORMED
                control[name] = value
            elif _is_token(name[:256]):
                metadata.append(field)
            else:
                return MALFORMED
        return Fields(control, tuple(metadata), pseudo_count > 0)


@lru_cache(512)
def _is_token(name: str) -> bool:
    return _TOKEN.fullmatch(name) is not None
