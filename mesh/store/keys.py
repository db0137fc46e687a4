"""Keys as the bytes that both stores sort."""

from mesh.store.protocol import Rejected


def encode(key: str) -> bytes:
    try:
        return key.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise Rejected(f"the key {key!r} is not valid Unicode") from None


def decode(key: bytes) -> str:
    """Never fails: a stray key that is not UTF-8 can still be paged past, and deleted."""
    return key.decode(errors="surrogateescape")


def span(prefix: bytes) -> tuple[bytes, bytes]:
    """The half-open range of the keys that start with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return prefix, stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\xff"  # UTF-8 has no 0xff
