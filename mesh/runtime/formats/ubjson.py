"""Checks that a Universal Binary JSON document is whole.

XGBoost's reader trusts the lengths in the file, so one that is cut short can crash the process.
"""

_SIZES = {
    ord(marker): size
    for size, markers in {0: "ZTF", 1: "iUC", 2: "I", 4: "ld", 8: "LD"}.items()
    for marker in markers
}
_OBJECT, _ARRAY, _STRING, _TYPED, _COUNTED = b"{[S$#"
_CLOSERS = {_OBJECT: ord("}"), _ARRAY: ord("]")}


def check_whole(data: bytearray) -> None:
    try:
        whole = _skip_value(data, 0) <= len(data)
    except (IndexError, KeyError, RecursionError):
        whole = False
    if not whole:
        raise ValueError("the file is cut short or damaged")


def _skip_value(data: bytearray, at: int) -> int:
    marker, at = data[at], at + 1
    if marker in _SIZES:
        return at + _SIZES[marker]
    if marker == _STRING:
        return sum(_count(data, at))
    closer = _CLOSERS[marker]
    if data[at] == _TYPED:
        count, start = _count(data, at + 3)
        return start + count * _SIZES[data[at + 1]]
    if data[at] == _COUNTED:
        count, at = _count(data, at + 1)
        for _ in range(count):
            at = _skip_value(data, at)
        return at
    while data[at] != closer:
        at = _skip_value(data, sum(_count(data, at)) if marker == _OBJECT else at)
    return at + 1


def _count(data: bytearray, at: int) -> tuple[int, int]:
    """A length, and where what it measures begins."""
    end = at + 1 + _SIZES[data[at]]
    return int.from_bytes(data[at + 1 : end], "big"), end
