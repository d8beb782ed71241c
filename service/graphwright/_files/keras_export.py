"""Opening one Keras file, in safe mode and without compiling, and exporting it."""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from graphwright_rewriters.support.disk_space import lack_of_space

_BY_HAND = (
    "load it yourself, with its code at hand, and rewrite what `model.export(FOLDER)` writes."
)
_ESCAPE_CODE = re.compile(r"\x1b\[\d+m")
_MAX_CAUSE_CHARACTERS = 300


class _RefusedError(Exception):
    """The message completes a sentence that starts with the file's name."""


def export(source: Path, target: Path) -> str:
    """Gives the reason why the file is refused, or an empty string."""
    try:
        _export(source, target)
    except _RefusedError as refused:
        return str(refused).encode(errors="replace").decode()
    return ""


def _restore_hard_sigmoid(model: Any) -> None:
    """Keras 3 gave the name another slope. It is the gate of every LSTM from before 2.3."""
    for layer in model._flatten_layers():
        for role in ("activation", "recurrent_activation"):
            if vars(layer).get(role) is keras.activations.hard_sigmoid:
                setattr(layer, role, lambda x: keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0))


def _export(source: Path, target: Path) -> None:
    version = _saved_by(source)
    is_old = version.startswith(("1", "2"))
    try:
        model = keras.saving.load_model(source, compile=False, safe_mode=True)
    except Exception as error:
        if lack_of_space(error):
            raise
        raise _RefusedError(_why_unopened(_first_cause(error), version, is_old)) from None
    if is_old:
        _restore_hard_sigmoid(model)
    try:
        model.export(str(target))
    except Exception as error:
        if lack_of_space(error):
            raise
        cause = _first_cause(error)
        raise _RefusedError(f"cannot be exported by Keras ({cause}). So {_BY_HAND}") from None


def _saved_by(source: Path) -> str:
    """The version of Keras that wrote the file."""
    try:
        if source.suffix == ".keras":
            with zipfile.ZipFile(source) as archive:
                return str(json.loads(archive.read("metadata.json"))["keras_version"])
        with h5py.File(source) as file:
            has_model, version = "model_config" in file.attrs, file.attrs.get("keras_version", "1")
    except Exception as error:
        problem = f"is cut short or damaged ({_first_cause(error)}). Copy the file again."
        raise _RefusedError(problem) from None
    if not has_model:
        raise _RefusedError(
            "holds no model, and may be weights alone. Build the model, load the weights into it, "
            "and save it with `model.save`."
        )
    return version.decode(errors="replace") if isinstance(version, bytes) else str(version)


def _why_unopened(cause: str, version: str, is_old: bool) -> str:
    if re.search(r"\b[Ll]ambda\b", cause):
        return f"has a Lambda layer, whose Python code is never run. If you trust it, {_BY_HAND}"
    if is_old:
        return (
            f"was saved by Keras {version:.20}, and Keras {keras.__version__} cannot open it "
            f"({cause}). Open it with Keras 2, as in `tf_keras.models.load_model(FILE, "
            "compile=False).export(FOLDER)`, and rewrite that folder."
        )
    return f"cannot be opened by Keras ({cause}). If it has layers of your own, {_BY_HAND}"


def _first_cause(error: BaseException) -> str:
    """Keras wraps an error in another for each level of the model, with its whole config."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(inner, KeyError | AttributeError | ImportError):
            break
        error = inner
    lines = _ESCAPE_CODE.sub("", str(error)).strip().splitlines() or [type(error).__name__]
    return re.split(r"(?<=\.) (?=[A-Z])", lines[0])[0].rstrip(".")[:_MAX_CAUSE_CHARACTERS]
