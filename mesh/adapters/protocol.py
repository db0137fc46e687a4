"""What an agent needs from a model server, whatever protocol that server speaks."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from mesh.errors import Code


class ServerInfo(Struct, frozen=True):
    capacity_bytes: int
    max_loading: int
    load_timeout_s: float
    default_size_bytes: int
    version: str
    # "/package.Service/Method" to the field numbers where the model's name goes (maybe none).
    methods: Mapping[str, tuple[int, ...]]
    any_method: bool  # methods that are not listed may be called too


class LocalModel(Struct, frozen=True):
    """A model as the server is to see it: with local paths, unless it fetches for itself."""

    id: str
    type: str
    path: str
    key: str
    disk_bytes: int = 0


class Loaded(Struct, frozen=True):
    size_bytes: int  # 0 if the server did not say
    max_concurrency: int  # 0 for no limit


class ModelServer(Protocol):
    """Failures are `MeshError`s with the server's code and words. All calls can be cancelled."""

    async def start(self) -> ServerInfo:
        """Waits for the server to be ready and empty. Raises if it says it never will be."""

    async def died(self) -> None:
        """Returns once the server has gone, at once if it has already. Then `start` again."""

    async def predict_size(self, model: LocalModel) -> int:
        """A guess, or 0. Never raises."""

    async def load(self, model: LocalModel) -> Loaded: ...

    async def measure(self, model_id: str) -> int:
        """The size of a loaded model, or 0. Never raises."""

    async def unload(self, model_id: str) -> None:
        """Succeeds also when the server does not have the model."""

    def served_name(self, model_id: str) -> str:
        """The name that inference requests must carry: the id, wherever the server can take it."""

    async def close(self) -> None: ...


def means_copy_lost(code: Code, message: str) -> bool:
    """Whether an inference error says that the server no longer has the model."""
    if code is Code.UNAVAILABLE:  # Triton
        return message.startswith("Request for unknown model") and message.endswith(
            (" is not found", " has no available versions")
        )
    if code is Code.INVALID_ARGUMENT:  # older MLServer
        return message.startswith("Model ") and message.endswith(" not found")
    return code is Code.NOT_FOUND
