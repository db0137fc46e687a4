"""Fetches models from storage into the folder that a model server reads."""

from mesh.storage.fetcher import Fetched, Storage
from mesh.storage.settings import StorageSettings

__all__ = ["Fetched", "Storage", "StorageSettings"]
