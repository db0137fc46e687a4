"""TLS settings whose files are read again for each new connection, so rotation needs no restart.

Files that do not load together, as in a half-written rotation, leave the last good set in use.
"""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import structlog
from msgspec import Struct

from mesh.errors import Code, MeshError

log = structlog.get_logger()

File = str | Path


class Pem(Struct, frozen=True):
    """The contents of files that loaded together."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


class _Tls:
    _protocol: ssl._SSLMethod

    def __init__(self, ca: File | None, cert: File | None, key: File | None) -> None:
        if (cert is None) != (key is None):
            raise MeshError(Code.INVALID_ARGUMENT, "a TLS certificate and its key go together")
        self._ca, self.cert, self.key = ca, cert, key
        self._pem = self._read()
        self._contexts: dict[tuple[str, ...], ssl.SSLContext] = {(): self._load(())}
        self._complaint = ""

    def context(self, alpn: Sequence[str] = ()) -> ssl.SSLContext:
        """A context that hands each new connection to one made from the files as they are then."""
        protocols = tuple(alpn)
        self._refresh()
        if protocols not in self._contexts:
            self._contexts[protocols] = self._load(protocols)
        rotating = _Rotating(self._protocol)
        rotating.tls, rotating.alpn = self, protocols
        return rotating

    def pem(self) -> Pem:
        """The newest good contents, for libraries that take no context."""
        self._refresh()
        return self._pem

    def _refresh(self) -> None:
        try:
            pem = self._read()
            if pem != self._pem:
                contexts = {alpn: self._load(alpn) for alpn in self._contexts}
                if pem == self._read():  # else OpenSSL may have seen other contents than we did
                    self._pem, self._contexts = pem, contexts
                    log.info("reloaded TLS files", cert=str(self.cert), ca=str(self._ca))
            self._complaint = ""
        except MeshError as error:
            if error.message != self._complaint:
                self._complaint = error.message
                log.warning("keeping the previous TLS files", cause=error.message)

    def _read(self) -> Pem:
        try:
            files = (self._ca, self.cert, self.key)
            return Pem(*(None if file is None else Path(file).read_bytes() for file in files))
        except OSError as error:
            message = f"cannot read the TLS file {error.filename}: {error.strerror}"
            raise MeshError(Code.INVALID_ARGUMENT, message) from None

    def _load(self, alpn: tuple[str, ...]) -> ssl.SSLContext:
        context = ssl.SSLContext(self._protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")  # RFC 9113, 9.2.2
        if alpn:
            context.set_alpn_protocols(alpn)
        self._configure(context)
        problem = f"{self._ca} holds no PEM certificates"
        try:
            if self._ca is not None:
                context.load_verify_locations(self._ca)
            problem = f"{self.cert} and {self.key} are not a PEM certificate and its unlocked key"
            if self.cert is not None:
                # Without a password OpenSSL would ask the terminal for one.
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            raise MeshError(Code.INVALID_ARGUMENT, problem) from None
        return context

    def _configure(self, context: ssl.SSLContext) -> None:
        raise NotImplementedError


class ServerTls(_Tls):
    """With `client_ca`, callers must show a certificate from it, or with "optional" may."""

    _protocol = ssl.PROTOCOL_TLS_SERVER

    def __init__(
        self,
        cert: File,
        key: File,
        client_ca: File | None = None,
        client_auth: Literal["require", "optional"] = "require",
    ) -> None:
        self.client_ca, self.client_auth = client_ca, client_auth
        super().__init__(client_ca, cert, key)

    def _configure(self, context: ssl.SSLContext) -> None:
        if self.client_ca is not None:
            optional = self.client_auth == "optional"
            context.verify_mode = ssl.CERT_OPTIONAL if optional else ssl.CERT_REQUIRED


class ClientTls(_Tls):
    """Trusts `ca`, or else the system's authorities. `server_name` replaces the address's host."""

    _protocol = ssl.PROTOCOL_TLS_CLIENT

    def __init__(
        self,
        ca: File | None = None,
        cert: File | None = None,
        key: File | None = None,
        server_name: str | None = None,
    ) -> None:
        self.ca, self.server_name = ca, server_name
        super().__init__(ca, cert, key)

    def _configure(self, context: ssl.SSLContext) -> None:
        if self.ca is None:
            context.load_default_certs()


class _Rotating(ssl.SSLContext):
    """A context cannot forget an authority or its session tickets, so whole ones are swapped."""

    tls: _Tls
    alpn: tuple[str, ...]

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self._current().wrap_bio(*args, **kwargs)

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        return self._current().wrap_socket(*args, **kwargs)

    def _current(self) -> ssl.SSLContext:
        self.tls._refresh()
        return self.tls._contexts[self.alpn]
