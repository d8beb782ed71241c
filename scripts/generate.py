"""Write the generated files: the gRPC code and the pass reference.

With --check, write nothing, and fail if a committed file is stale.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
SERVICE = "graphwright_protos/v1/rewriter.proto"


def proto_code() -> dict[Path, str]:
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    tools = Path(sys.executable).parent
    protoc = [
        *(str(ROOT / ".tools/protoc/bin/python"), "-m", "grpc_tools.protoc", "-I."),
        f"--plugin=protoc-gen-mypy={tools / 'protoc-gen-mypy'}",
        f"--plugin=protoc-gen-mypy_grpc={tools / 'protoc-gen-mypy_grpc'}",
    ]
    with tempfile.TemporaryDirectory() as out:
        for arguments in (
            [f"--python_out={out}", f"--mypy_out=quiet:{out}", *sources],
            [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", SERVICE],
        ):
            subprocess.run([*protoc, *arguments], cwd=PROTOS, check=True)
        written = Path(out).rglob("*.py*")
        return {PROTOS / path.relative_to(out): path.read_text("utf-8") for path in written}


def pass_reference() -> dict[Path, str]:
    # These import the code that `proto_code` writes.
    from graphwright._display.passes import passes_page
    from graphwright_rewriters.pipeline import list_passes

    return {ROOT / "docs/passes.md": passes_page(list_passes())}


def main() -> None:
    for generate in (proto_code, pass_reference):
        for path, text in generate().items():
            if "--check" not in sys.argv:
                path.write_text(text, "utf-8")
            elif not path.exists() or path.read_text("utf-8") != text:
                sys.exit(f"{path.relative_to(ROOT)} is stale. Run `make generate`.")


if __name__ == "__main__":
    main()
