"""A read-only view of the mesh in a browser."""

from mesh.console.routes import console_routes

__all__ = ["console_routes"]
