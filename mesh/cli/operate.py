"""The commands that steer a running mesh: reload, rollback, drain, backup and restore."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from mesh.cli.options import Duration, option, with_client
from mesh.cli.targets import Target
from mesh.cli.terminal import Progress, say, size
from mesh.client import Client


@click.command()
@click.argument("name")
@with_client
def reload(client: Client, name: str) -> None:
    """Fetch a service's files again. The old ones serve until the new ones are loaded."""
    say(f"{Target.of(client.reload(name))} is reloading")


@click.command()
@click.argument("name")
@with_client
def rollback(client: Client, name: str) -> None:
    """Return a service to its previous revision, without a failed request."""
    say(f"{Target.of(client.rollback(name))} rolled back")


@click.command()
@click.argument("pod")
@option("--wait/--no-wait", default=True, help="Wait until the pod has gone.")
@option("--timeout", "timeout_s", type=Duration(), default="5m", help="How long to wait.")
@with_client
def drain(client: Client, pod: str, wait: bool, timeout_s: float) -> None:
    """Move a pod's models elsewhere and stop it. It serves until they have moved."""
    target = Target.of(client.drain(pod))
    say(f"{target} is draining")
    if wait:
        with Progress(f"waiting for {target}") as progress:
            client.wait_deleted(*target, timeout_s, progress=progress)
        say(f"{target} drained")


@click.command()
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@with_client
def backup(client: Client, file: str) -> None:
    """Save everything declared, as of one moment, to FILE or to standard output."""
    if file == "-":
        if sys.stdout.isatty():
            raise click.UsageError("name a file, or redirect standard output")
        client.backup(sys.stdout.buffer)
        sys.stdout.buffer.flush()
    elif Path(file).exists() and not Path(file).is_file():  # a pipe or a device
        with Path(file).open("wb") as stream:
            client.backup(stream)
    else:
        with _replacing(Path(file).resolve()) as output:
            client.backup(output)
        say(f"saved {file} ({size(Path(file).stat().st_size)})")


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A private file that takes the place of `path` only once it is whole and on disk.

    click's atomic files would not do: they replace the old file even after an error.
    """
    try:
        descriptor, name = tempfile.mkstemp(prefix=".mesh-backup-", dir=path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path.parent)) from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@click.command()
@click.argument("file", default="-", type=click.Path(allow_dash=True, readable=False))
@with_client
def restore(client: Client, file: str) -> None:
    """Load a backup from FILE or standard input. Run it again to resume an interrupted one."""
    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("name a file, or redirect standard input")
    with click.open_file(file, "rb") as source:
        result = client.restore(source)
    say(f"restored: {result.written} written, {result.unchanged} already there")
