"""Drives model servers: any that speaks `mmesh.ModelRuntime`, and MLServer and Triton as they are."""

from pathlib import Path

from mesh.adapters.protocol import Loaded, LocalModel, ModelServer, ServerInfo, means_copy_lost
from mesh.adapters.runtime import RuntimeServer
from mesh.errors import Code, MeshError
from mesh.resources.specs import Adapter

__all__ = ["Loaded", "LocalModel", "ModelServer", "ServerInfo", "connect", "means_copy_lost"]


def connect(adapter: Adapter | None, address: str, models_dir: Path) -> ModelServer:
    """The server at "host:port" or "unix:PATH". Nothing is dialled until `start`."""
    if adapter is None:
        return RuntimeServer(address)
    raise MeshError(Code.UNIMPLEMENTED, f"The {adapter.server_type} adapter is not built in")
