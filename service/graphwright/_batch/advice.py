"""The engine's advice names the flags of `rewrite`. A batch takes some of them as keys."""

from __future__ import annotations

import re

from graphwright_protos.v1.batch_pb2 import BatchEntry

KEYS = {
    "--inputs": "inputs",
    "--outputs": "outputs",
    "--tags": "tags",
    "--signature": "signatures",
    "--checkpoint": "checkpoint",
    "--sample": "samples",
    "--shape": "shape",
    "--hold": "hold",
    "--rtol": "rtol",
    "--atol": "atol",
    "--warm-up": "warm_up",
}

_FLAG = re.compile(rf"(?<![\w'/-])({'|'.join(KEYS)})(?![\w-])")
_COMMAND = re.compile(r"`[^`]*`")


def for_batch(text: str) -> str:
    """A quoted command is one for `rewrite`, and stays as it is."""
    commands = [range(*found.span()) for found in _COMMAND.finditer(text)]

    def key(flag: re.Match[str]) -> str:
        is_quoted = any(flag.start() in command for command in commands)
        return flag[0] if is_quoted else f"`{KEYS[flag[0]]}` (in --config)"

    return _FLAG.sub(key, text)


def asks_for_budget(text: str) -> bool:
    return "--verify-seconds" in text or "--verify-memory" in text


def reword(entry: BatchEntry) -> None:
    entry.error = for_batch(entry.error)
    if entry.HasField("report"):
        report, verdict = entry.report, entry.report.verification
        verdict.reason = for_batch(verdict.reason)
        for texts in (report.warnings, verdict.notes, report.profile.notes):
            for number, text in enumerate(texts):
                texts[number] = for_batch(text)
