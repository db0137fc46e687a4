"""The numbers and the frame layout of HTTP/2 (RFC 9113)."""

import struct
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Frame types and flags are plain integers, because each frame compares them.
DATA = 0
HEADERS = 1
PRIORITY = 2
RST_STREAM = 3
SETTINGS = 4
PUSH_PROMISE = 5
PING = 6
GOAWAY = 7
WINDOW_UPDATE = 8
CONTINUATION = 9

END_STREAM = ACK = 0x01
END_HEADERS = 0x04
PADDED = 0x08
HAS_PRIORITY = 0x20

MAX_31_BITS = 2**31 - 1  # the largest stream id, and the largest window
DEFAULT_WINDOW = 65_535
DEFAULT_FRAME_BYTES = 16_384

# Length and type in one word, then flags, then the stream id.
HEADER = struct.Struct(">IBI")
SETTING = struct.Struct(">HI")


class Setting(IntEnum):
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Error(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11
    INADEQUATE_SECURITY = 12


class Violation(Exception):
    """The peer broke the protocol in a way that ends the connection."""

    def __init__(self, message: str, code: Error = Error.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def header_frames(stream_id: int, block: bytes, flags: int) -> bytes:
    """A HEADERS frame, and as many CONTINUATION frames as `block` needs."""
    if len(block) <= DEFAULT_FRAME_BYTES:
        return HEADER.pack(len(block) << 8 | HEADERS, flags | END_HEADERS, stream_id) + block
    first, *middle, last = (
        block[at : at + DEFAULT_FRAME_BYTES] for at in range(0, len(block), DEFAULT_FRAME_BYTES)
    )
    return (
        frame(HEADERS, flags, stream_id, first)
        + b"".join(frame(CONTINUATION, 0, stream_id, part) for part in middle)
        + frame(CONTINUATION, END_HEADERS, stream_id, last)
    )


def unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]
