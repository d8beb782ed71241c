"""Looks through a model's config for all that would run its author's code or read other files.

Keras 2 has no safe mode for `.h5`, and in a `.keras` file it imports any module that is named. How
much the safe mode of Keras 3 stops depends on its release. So each name must be a known one.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from tensorflow.python.util.tf_export import get_symbol_from_name

from graphwright._files.keras.guard import refuse_unless_allowed
from graphwright._files.keras.refusals import IF_TRUSTED, KerasModelError

_KERAS = ("keras", "tf_keras")
_KERAS3_LIBRARIES = ("keras_hub", "keras_cv", "keras_nlp")
"""Keras 3 imports these, and takes only layers and the like from them."""
_VALUES = re.compile(r"__(tensor|numpy|bytes|ellipsis|slice|tuple|keras_tensor)__")
_SPECS = ("TensorSpec", "RaggedTensorSpec", "SparseTensorSpec")
_FOREIGN_LAYERS = ("TFSMLayer", "ReloadedLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_PATH_SETTINGS = ("vocabulary", "vocabulary_file", "ckpt_to_load_from")
_LOOKUP_FUNCTIONS = ("get", "serialize", "deserialize")
_TENSOR_MEMBERS = re.compile(
    r"(with_)?(flat_)?values|(nested_)?(row_(splits|starts|limits|lengths)|value_rowids)|nrows"
    r"|(bounding|dense)_shape|indices|with_row_splits_dtype|merge_dims|to_(tensor|sparse)"
)
"""What Keras 2 turns into layers, of a ragged or a sparse tensor."""

Entry = dict[str, Any]


def screen(config: Any, keras: Any, own: Collection[str]) -> None:
    """`own` has the names of the layers and functions that plug-ins have brought."""
    known = _Names(keras)
    for entry in _dicts_in(config):
        kind = entry.get("class_name")
        kinds_of_code = (value for key, value in entry.items() if key.endswith("_type"))
        if kind == "__lambda__" or "lambda" in kinds_of_code:
            raise KerasModelError(
                f"has a Lambda layer, whose Python code is never run. {IF_TRUSTED}"
            )
        if not isinstance(kind, str) or "config" not in entry or _VALUES.fullmatch(kind):
            continue
        if kind == "__typespec__":
            name = str(entry.get("spec_name"))
            is_known = name in _SPECS and _in_tensorflow(entry, name) is not None
        elif kind == "function":
            name = str(entry["config"])
            is_known = name in own or known.has_function(entry, name)
        else:
            name = str(entry.get("registered_name", kind) or kind)
            is_known = name in own and entry.get("registered_name", kind) == name
            if not is_known and (is_known := known.has_class(entry, kind)):
                _screen_layer(kind, entry["config"])
        if not is_known:
            raise KerasModelError(
                f"uses {name!r:.100}, which is no part of Keras {keras.__version__}. Name the "
                "Python file that defines it with `plugins=['FILE.py']`."
            )


class _Names:
    """The classes and functions of one Keras that a model may be made of."""

    def __init__(self, keras: Any) -> None:
        self._libraries = () if keras.__version__.startswith("2.") else _KERAS3_LIBRARIES
        modules = [m for name, m in list(sys.modules.items()) if _root(name) == keras.__name__]
        self._classes = {"BatchNormalizationV1", "BatchNormalizationV2"} | {
            name
            for module in modules
            for name, value in vars(module).items()
            if inspect.isclass(value) and hasattr(value, "from_config")
        }
        self._functions = {
            name
            for module in modules
            if re.search(r"\.(activations|losses|metrics|ops(\.\w+)?)$", module.__name__)
            and ".src." not in module.__name__
            for name, value in vars(module).items()
            if inspect.isfunction(value) and name not in _LOOKUP_FUNCTIONS
        }

    def has_class(self, entry: Entry, name: str) -> bool:
        root = _root(entry.get("module"))
        if root in self._libraries:
            return True
        if not root and name.endswith("Column"):  # TensorFlow has a fixed list of these.
            return True
        return root in ("", *_KERAS) and name in self._classes and _has_one_name(entry, name)

    def has_function(self, entry: Entry, name: str) -> bool:
        if _is_operation(_in_tensorflow(entry, name)):
            return True
        is_ours = _root(entry.get("module")) in ("", "builtins", *_KERAS)
        return is_ours and name in self._functions and _has_one_name(entry, name)


def _screen_layer(kind: str, settings: Any) -> None:
    if kind in _FOREIGN_LAYERS:
        raise KerasModelError(f"has a {kind}, which loads a program of its own. {IF_TRUSTED}")
    if not isinstance(settings, dict):  # An early Sequential is a list of layers.
        return
    for key in _PATH_SETTINGS:
        if isinstance(path := settings.get(key), str | dict) and not _is_array(path):
            problem = f"has a {kind} that reads {path!r:.200}, and no other file is ever read"
            raise KerasModelError(f"{problem}. {IF_TRUSTED}")
    name, is_safe = "", True
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        name = str(settings.get("function"))
        is_safe = name.startswith("raw_ops.") or _is_operation(get_symbol_from_name(name))
    elif kind in ("InstanceProperty", "InstanceMethod"):
        name = str(settings.get("attr_name"))
        is_safe = _TENSOR_MEMBERS.fullmatch(name) is not None
    elif kind == "ClassMethod":
        name = f"{settings.get('cls_symbol')}.{settings.get('method_name')}"
        is_safe = name.startswith("RaggedTensor.from_")
    elif kind == "TensorFlowOpLayer":  # It makes its node behind the guard's back.
        node = settings.get("node_def")
        refuse_unless_allowed(
            str(node.get("op") if isinstance(node, dict) else node), has_attrs=False
        )
    if not is_safe:
        problem = f"has a {kind} that calls {name!r:.100}, which is no operation on tensors"
        raise KerasModelError(f"{problem}. {IF_TRUSTED}")


def _dicts_in(config: Any) -> Iterator[Entry]:
    waiting = [config]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting.extend(value.values())
        elif isinstance(value, list):
            waiting.extend(value)


def _is_array(value: Any) -> bool:
    kinds = ("__tuple__", "__numpy__", "__tensor__")
    return isinstance(value, dict) and value.get("class_name") in kinds


def _root(module: object) -> str:
    return str(module or "").partition(".")[0]


def _has_one_name(entry: Entry, name: str) -> bool:
    """Where a module lacks the name, Keras 2 takes whatever it has under the registered one."""
    return entry.get("registered_name") in (None, name, entry["class_name"])


def _in_tensorflow(entry: Entry, name: str) -> Any:
    module = sys.modules.get(str(entry.get("module")))
    return vars(module).get(name) if module and _root(module.__name__) == "tensorflow" else None


def _is_operation(function: Any) -> bool:
    """Keras makes layers only of functions that dispatch on tensors. The guard sees their ops."""
    is_dispatched = hasattr(function, "_tf_fallback_dispatchers")
    return is_dispatched and function.__name__ not in _LOOKUP_FUNCTIONS
