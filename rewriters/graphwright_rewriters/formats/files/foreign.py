"""Detection of files that users mistake for a model, with what to do about each."""

from __future__ import annotations

import re

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.files.encoding import Source

_FROM_KERAS = "A server never opens a Keras file. Send it with Graphwright's own client."
_SIGNATURES = {
    rb"\x89HDF": f"an HDF5 (.h5) file. {_FROM_KERAS}",
    rb"PK\x03\x04": f"a zip archive. Unpack it, unless it is a .keras file. {_FROM_KERAS}",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. Save it as UTF-8.",
    rb"\s*<(!DOCTYPE|!doctype|html)": "a web page. Download the raw file instead.",
}


def refuse_foreign(source: Source) -> None:
    """Raise if the file is of a known kind that is not a model for Graphwright."""
    if re.match(rb"(\xef\xbb\xbf)?version https://git-lfs", source.content):
        raise InvalidInputError(
            ErrorReason.GIT_LFS_POINTER,
            f"{source.name} is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it.",
        )
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, source.content, re.DOTALL):
            raise InvalidInputError(ErrorReason.UNSUPPORTED_FORMAT, f"{source.name} is {advice}")
