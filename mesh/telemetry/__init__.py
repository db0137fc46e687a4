"""Logs, metrics, and the HTTP listener for probes that every role has."""

from mesh.telemetry.logs import configure_logging
from mesh.telemetry.web import is_loopback, serve_http, serve_status

__all__ = ["configure_logging", "is_loopback", "serve_http", "serve_status"]
