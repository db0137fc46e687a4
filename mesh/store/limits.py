"""What etcd refuses in a transaction, checked up front so that both stores refuse the same."""

from collections.abc import Sequence

from mesh.store import keys
from mesh.store.protocol import (
    MAX_TXN_BYTES,
    MAX_TXN_OPS,
    Compare,
    DeletePrefix,
    Op,
    Put,
    Rejected,
)

MAX_PREFIX_BYTES = 100
# etcd counts the encoded request. These cover the longest prefix, framing and its own header,
# so that what fits does not depend on the store or the prefix.
_KEY_OVERHEAD_BYTES = MAX_PREFIX_BYTES + 40
_TXN_OVERHEAD_BYTES = 512


def check(compares: Sequence[Compare], ops: Sequence[Op]) -> None:
    """Raises `Rejected` unless etcd, with its default limits, would take the transaction."""
    for count, what in (len(compares), "comparisons"), (len(ops), "operations"):
        if count > MAX_TXN_OPS:
            raise Rejected(f"a transaction has {count} {what}; the store takes {MAX_TXN_OPS}")

    size = _TXN_OVERHEAD_BYTES + sum(_size(compare.key) for compare in compares)
    written: set[str] = set()
    deleted: set[str] = set()
    prefixes: list[str] = []
    for op in ops:
        if isinstance(op, Put):
            _check_new_key(op.key, written)
            written.add(op.key)
            size += _size(op.key) + len(op.value)
        elif isinstance(op, DeletePrefix):
            prefixes.append(op.prefix)
            size += 2 * _size(op.prefix)
        else:
            deleted.add(op.key)
            size += _size(op.key)

    if size > MAX_TXN_BYTES:
        raise Rejected(f"a transaction takes {size} bytes; the store takes {MAX_TXN_BYTES}")
    for key in written:
        if key in deleted or key.startswith(tuple(prefixes)):
            raise Rejected(f"a transaction both writes and deletes the key {key!r}")


def _check_new_key(key: str, written: set[str]) -> None:
    if not key:
        raise Rejected("a key must not be empty")
    if key in written:
        raise Rejected(f"a transaction writes the key {key!r} twice")
    try:
        key.encode()
    except UnicodeEncodeError:
        raise Rejected(f"the key {key!r} is not valid Unicode") from None


def _size(key: str) -> int:
    return len(keys.encode(key)) + _KEY_OVERHEAD_BYTES
