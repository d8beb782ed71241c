"""Pointing a model server's config at the results. It has each model's whole path."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from google.protobuf import text_encoding

from graphwright._files.disk import display_name, file_errors
from graphwright._files.model_files import is_saved_model
from graphwright._files.urls import Place, Url

MAX_BYTES = 16 << 20

_GAP = rb"(?:\s|#[^\n]*+)*+"
_STRING = rb""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_IS_CONFIG = re.compile(rb"(?:\xef\xbb\xbf)?%s(?:\w+%s[:{<]|\{)" % (_GAP, _GAP))
# Comments and other strings are matched too, so that nothing inside one is taken for a field.
_TOKEN = re.compile(
    rb'(?P<field>(?:\bbase_path|"base_path")%s:%s)(?P<value>(?:%s)(?:%s(?:%s))*)|#[^\n]*|%s'
    % (_GAP, _GAP, _STRING, _GAP, _STRING, _STRING)
)
_PARTS = re.compile(rb"#[^\n]*|(%s)" % _STRING)
_SAME_STORES = {"s3a": "s3", "gcs": "gs"}


class Redirected(NamedTuple):
    content: bytes
    remark: str


class BasePaths:
    def __init__(self, source: Place, target: Place, models: Sequence[str]) -> None:
        self._source, self._target, self._models = source, target, models

    def redirect(self, content: bytes, *, are_written: bool = True) -> Redirected:
        """Only the paths change. One stays if the server would find no version at its new place."""
        kept: list[str] = []

        def replacement(token: re.Match[bytes]) -> bytes:
            name = self._name_of(_text_of(token["value"])) if token["value"] else None
            if name is None:
                return token[0]
            old, new = self._source / name, self._target / name
            if are_written and not _has_version(new) and _has_version(old):
                kept.append(display_name(old))
                return token[0]
            return token["field"] + _quoted(str(new), token["value"][:1])

        if b"base_path" not in content or not _IS_CONFIG.match(content):
            return Redirected(content, "")
        content = _TOKEN.sub(replacement, content)
        remark = f"It still serves {', '.join(kept)}, of which the output has no SavedModel."
        return Redirected(content, remark if kept else "")

    def _name_of(self, text: str) -> str | None:
        """Where in the input a path leads. No store is opened because a file names it."""
        if isinstance(self._source, Url):
            url, root = (f"{_normal(url)}/" for url in (text, str(self._source)))
            return url.removeprefix(root).strip("/") if url.startswith(root) else None
        text = text.removeprefix("file://")
        if not text or "://" in text or "\0" in text:
            return None
        # A relative path starts from where the server does, which is known only if it leads on.
        if not (Path(text).is_absolute() or os.path.lexists(text)):
            return None
        path = Path(text).absolute()
        for start in (*reversed(path.parents), path):
            real, rest = Path(os.path.realpath(start)), path.relative_to(start)
            if ".." not in rest.parts and real.is_relative_to(self._source):
                return "/".join((real.relative_to(self._source) / rest).parts)
        return self._behind_links.get(os.path.realpath(path))

    @functools.cached_property
    def _behind_links(self) -> dict[str, str]:
        """A link may lead out of the input, and the config straight to its end."""
        folders = {str(up) for name in self._models for up in PurePosixPath(name).parents[:-1]}
        return {os.path.realpath(str(self._source / name)): name for name in sorted(folders)}


def _has_version(folder: Place) -> bool:
    with file_errors("read", folder):
        return folder.is_dir() and any(map(is_saved_model, folder.iterdir()))


def _normal(url: str) -> str:
    scheme, _, path = url.partition("://")
    return f"{_SAME_STORES.get(scheme, scheme)}://{path.strip('/')}"


def _text_of(value: bytes) -> str:
    """Strings that follow one another are one."""
    escaped = b"".join(part[1:-1] for part in _PARTS.findall(value))
    try:
        return os.fsdecode(text_encoding.CUnescape(escaped.decode()))
    except ValueError:
        return ""


def _quoted(text: str, quote: bytes) -> bytes:
    escaped = os.fsencode(text).replace(b"\\", b"\\\\").replace(quote, b"\\" + quote)
    return quote + escaped.replace(b"\n", b"\\n") + quote
