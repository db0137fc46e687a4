"""A multi-model serving registry and router. The public Python API is `mesh.client`."""

__version__ = "0.1.0"
