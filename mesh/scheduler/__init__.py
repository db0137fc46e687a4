"""The one leader among the servers, which decides what copies and pods should exist."""

from mesh.scheduler.election import campaign

__all__ = ["campaign"]
