"""Manifests in, typed specs out. `mesh.resources.files` reads them from YAML and JSON files."""

from mesh.resources.manifests import decode, normalise, parse, warnings
from mesh.resources.values import Invalid, check_name, parse_quantity

__all__ = ["Invalid", "check_name", "decode", "normalise", "parse", "parse_quantity", "warnings"]
