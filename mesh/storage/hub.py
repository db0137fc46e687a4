"""Downloads from the Hugging Face Hub, with every file taken from the same commit."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

import msgspec
from msgspec import Struct
from yarl import URL

from mesh.errors import Code, MeshError
from mesh.storage.names import inner_path
from mesh.storage.request import Location
from mesh.storage.source import Blob, Listing
from mesh.storage.web import WebClient, body, join

_REPO = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_MAX_INDEX_BYTES = 16 << 20


class _File(Struct, frozen=True):
    rfilename: str
    size: int | None = None


class _Commit(Struct, frozen=True):
    sha: str
    siblings: tuple[_File, ...]


class HubSource:
    ranged = False

    def __init__(self, client: WebClient, location: Location) -> None:
        self._client = client
        self._location = location
        self._endpoint = location.get("endpoint").rstrip("/") or "https://huggingface.co"
        self._repo = location.require("repo")
        self._revision = location.get("revision") or "main"
        token = location.get("token").strip()
        self._credentials = [("Authorization", f"Bearer {token}")] if token else []
        self._commit: _Commit | None = None
        if not _REPO.fullmatch(self._repo):
            raise MeshError(Code.INVALID_ARGUMENT, f"the repo {self._repo!r} is not owner/name")

    def describe(self, path: str) -> str:
        return f"hf://{self._repo}:{self._revision}/{path}"

    async def list(self, path: str, cached: Listing) -> Listing:
        commit = self._commit = self._commit or await self._resolve()
        path = inner_path(path)
        prefix = f"{path}/".lstrip("/")
        return tuple(
            Blob(file.rfilename, file.rfilename[len(prefix) :], file.size, commit.sha)
            for file in commit.siblings
            if f"{file.rfilename}/".startswith(prefix)
        )

    async def read(self, blob: Blob, part: range | None) -> AsyncGenerator[bytes, None]:
        url = join(self._endpoint, f"{self._repo}/resolve/{blob.version}/{blob.key}")
        async with aclosing(self._stream(url)) as chunks:
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        self._commit = None

    async def _resolve(self) -> _Commit:
        revision = quote(self._revision, safe="")
        url = join(f"{self._endpoint}/api/models/{self._repo}/revision/{revision}?blobs=true", "")
        index = bytearray()
        async with aclosing(self._stream(url)) as chunks:
            async for chunk in chunks:
                index += chunk
                if len(index) > _MAX_INDEX_BYTES:
                    raise MeshError(Code.RESOURCE_EXHAUSTED, f"{self._repo} lists too many files")
        try:
            return msgspec.json.decode(index, type=_Commit)
        except msgspec.DecodeError:
            raise MeshError(
                Code.FAILED_PRECONDITION, f"the hub did not list the files of {self._repo}"
            ) from None

    async def _stream(self, url: URL) -> AsyncGenerator[bytes, None]:
        async with await self._client.get(url, self._location, self._credentials) as response:
            async for chunk in body(response):
                yield chunk
