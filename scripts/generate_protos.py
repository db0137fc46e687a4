"""Writes `mesh/proto/*_pb2.py` from `protos/`. With --check, fails if they are stale."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def generate() -> dict[Path, str]:
    sources = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        flags = [f"-I{ROOT / 'protos'}", f"--python_out={out}", f"--pyi_out={out}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *sources], check=True)
        return {
            ROOT / "mesh/proto" / path.name: relocate(path, Path(out))
            for path in Path(out).rglob("*_pb2.py*")
        }


def relocate(path: Path, out: Path) -> str:
    """Moves a module into `mesh.proto`, and its messages into that package's private pool."""
    module = ".".join(path.relative_to(out).with_suffix("").parts)
    return (
        path.read_text()
        .replace(f"'{module}'", f"'mesh.proto.{path.stem}'")
        .replace(
            "from google.protobuf import descriptor_pool as _descriptor_pool",
            "from mesh.proto import POOL as _POOL",
        )
        .replace("_descriptor_pool.Default()", "_POOL")
    )


if __name__ == "__main__":
    for target, text in generate().items():
        if "--check" not in sys.argv:
            target.write_text(text)
        elif not target.exists() or target.read_text() != text:
            sys.exit(f"{target.relative_to(ROOT)} is stale: run `make protos`")
