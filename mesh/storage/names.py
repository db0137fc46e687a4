"""Names on disk for text that users chose."""

import hashlib
import re

from mesh.errors import Code, MeshError

_PLAIN = re.compile(r"[A-Za-z0-9-][A-Za-z0-9._-]{0,199}")
_ESCAPED = re.compile(r"\.x[0-9a-f]{32}\Z")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_MAX_DEPTH = 64  # walking and removing a folder recurse


def folder_name(model_id: str) -> str:
    """At most 200 of `[A-Za-z0-9._-]`, not starting with "." or "_", and different for each id.

    An ordinary id is its own name. Any other keeps a readable stem and gains a hash. So does
    an id that looks like such a name, or it could take another model's folder.
    """
    if _PLAIN.fullmatch(model_id) and not _ESCAPED.search(model_id):
        return model_id
    stem = _UNSAFE.sub("-", model_id).strip("_-")[:64] or "model"
    digest = hashlib.sha256(model_id.encode(errors="surrogatepass")).hexdigest()
    return f"{stem}.x{digest[:32]}"


def inner_path(name: str) -> str:
    """`name` without empty and "." elements, so that it stays in any folder it is joined to."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise MeshError(Code.INVALID_ARGUMENT, f"the path {name!r} leaves its folder")
    if len(parts) > _MAX_DEPTH:
        raise MeshError(Code.INVALID_ARGUMENT, f"a path is over {_MAX_DEPTH} folders deep")
    return "/".join(parts)
