"""The commands that change what is declared: apply, validate and delete."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import click

from mesh.cli import targets
from mesh.cli.options import option, with_client
from mesh.cli.targets import Target
from mesh.cli.terminal import complain, say
from mesh.errors import Code, MeshError
from mesh.resources.specs import Manifest

if TYPE_CHECKING:
    from mesh.client import Client

T = TypeVar("T")

# Refusals of one object, which say nothing about the next.
_OBJECT_ERRORS = (
    Code.ALREADY_EXISTS,
    Code.FAILED_PRECONDITION,
    Code.INVALID_ARGUMENT,
    Code.NOT_FOUND,
)

_strict_option = option("--strict", is_flag=True, help="Treat warnings as errors.")


@click.command()
@targets.filename_option
@_strict_option
@with_client
def apply(client: "Client", filenames: tuple[str, ...], strict: bool) -> None:
    """Create or update the objects in manifests. If any is invalid, nothing is written."""

    def write(manifest: Manifest) -> None:
        (result,) = client.apply(manifest)
        say(f"{Target.of(manifest)} {result.action}")

    _each(targets.read_manifests(filenames, strict=strict), write)


@click.command()
@targets.filename_option
@_strict_option
def validate(filenames: tuple[str, ...], strict: bool) -> None:
    """Check manifests, with no server."""
    for manifest in targets.read_manifests(filenames, strict=strict):
        say(f"{Target.of(manifest)} is valid")


@click.command(epilog=targets.KINDS_HELP)
@click.argument("words", nargs=-1, metavar="KIND NAME...")
@targets.filename_option
@targets.all_option
@option("--ignore-not-found", is_flag=True, help="Succeed also if an object is already gone.")
@with_client
def delete(
    client: "Client",
    words: tuple[str, ...],
    filenames: tuple[str, ...],
    every: bool,
    ignore_not_found: bool,
) -> None:
    """Delete objects. When this returns they are gone, and their names are free."""

    def remove(target: Target) -> None:
        if client.delete(*target):
            say(f"{target} deleted")
        elif not (ignore_not_found or every):
            raise MeshError(Code.NOT_FOUND, f"{target.kind} {target.name!r} does not exist")

    _each(targets.chosen(client, words, filenames, every), remove)


def _each(items: Iterable[T], action: Callable[[T], None]) -> None:
    """Goes on after a refusal, as kubectl does, so the output says what became of every object."""
    refused = False
    for item in items:
        try:
            action(item)
        except MeshError as error:
            if error.code not in _OBJECT_ERRORS:
                raise
            complain("error", error.message)
            refused = True
    if refused:
        raise click.exceptions.Exit(1)
