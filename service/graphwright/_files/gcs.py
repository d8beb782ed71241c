"""What Google Cloud Storage needs beyond fsspec's common interface."""

from __future__ import annotations

import base64
import functools
import hashlib
import logging
from collections.abc import Iterable
from typing import Any

from graphwright._files.store_errors import NO_BUCKET, is_denied

SCHEMES = ("gs", "gcs")

# It logs a traceback for each error that it goes on to raise.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def is_gcs(filesystem: Any) -> bool:
    return not set(SCHEMES).isdisjoint(filesystem.protocol)


def upload_options(pieces: Iterable[bytes]) -> dict[str, Any]:
    """Have the store refuse an upload that arrives damaged, and keep the earlier object.

    gcsfs itself only compares checksums once the object has been replaced. It sends the fields
    that are in its table, where the checksum is not.
    """
    from gcsfs.core import SUPPORTED_FIXED_KEY_METADATA  # type: ignore[import-untyped]

    SUPPORTED_FIXED_KEY_METADATA.setdefault("md5_hash", "md5Hash")
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return {"fixed_key_metadata": {"md5_hash": base64.b64encode(digest.digest()).decode()}}


@functools.cache
def require_bucket(filesystem: Any, bucket: str) -> None:
    """gcsfs raises the same error for a missing bucket as for a missing object."""
    try:
        filesystem.call("GET", "b/{}/o", bucket, maxResults=1)
    except FileNotFoundError:
        raise FileNotFoundError(NO_BUCKET) from None
    except OSError as error:
        if not is_denied(error):  # Credentials may be for one prefix.
            raise
