"""Runs a SavedModel through `TF_LoadSessionFromSavedModel`, the loader of TensorFlow Serving.

It needs nothing but TensorFlow, so that older installs can use it too.
"""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef


class _Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


_LIBRARY = ctypes.CDLL(str(next(Path(tf.__file__).parent.glob("libtensorflow_cc.so*"))))


def _call(name, *arguments, gives=c_void_p):
    function = getattr(_LIBRARY, f"TF_{name}")
    function.restype = gives
    result = function(*arguments)
    return c_void_p(result) if gives is c_void_p else result


def _checked(name, *arguments):
    status = _call("NewStatus")
    result = _call(name, *arguments, status)
    if _call("GetCode", status, gives=c_int):
        raise RuntimeError(_call("Message", status, gives=c_char_p).decode())
    return result


def _content(buffer):
    fields = _Buffer.from_address(buffer.value)
    return ctypes.string_at(fields.data, fields.length)


def _tensor(proto):
    content = proto.SerializeToString()
    tensor = _call("AllocateTensor", 1, (c_int64 * 1)(0), 1, c_size_t(0))
    buffer = _call("NewBufferFromString", content, c_size_t(len(content)))
    _checked("TensorFromProto", buffer, tensor)
    return tensor


def _array(tensor):
    sizes = [
        _call("Dim", tensor, n, gives=c_int64) for n in range(_call("NumDims", tensor, gives=c_int))
    ]
    size = _call("TensorByteSize", tensor, gives=c_size_t)
    proto = TensorProto(
        dtype=_call("TensorType", tensor, gives=c_int),
        tensor_shape=tf.TensorShape(sizes).as_proto(),
        tensor_content=ctypes.string_at(_call("TensorData", tensor), size),
    )
    return tf.make_ndarray(proto)


class Loaded:
    def __init__(self, folder):
        self._graph, meta = _call("NewGraph"), _call("NewBuffer")
        where = _call("NewSessionOptions"), None, str(folder).encode(), (c_char_p * 1)(b"serve"), 1
        self._session = _checked("LoadSessionFromSavedModel", *where, self._graph, meta)
        self.signatures = MetaGraphDef.FromString(_content(meta)).signature_def

    def run(self, key, inputs):
        """The numeric outputs of a signature, for a `TensorProto` of each input."""
        signature, names = self.signatures[key], list(self.signatures[key].outputs)
        feeds = self._places(signature.inputs[name] for name in inputs)
        values = (c_void_p * len(inputs))(*map(_tensor, inputs.values()))
        fetches, results = self._places(signature.outputs.values()), (c_void_p * len(names))()
        tensors = feeds, values, len(inputs), fetches, results, len(names)
        _checked("SessionRun", self._session, None, *tensors, None, 0, None)
        return {name: _array(c_void_p(results[number])) for number, name in enumerate(names)}

    def _places(self, infos):
        parts = [info.name.partition(":") for info in infos]
        found = [
            _Output(_call("GraphOperationByName", self._graph, name.encode()), int(port or 0))
            for name, _, port in parts
        ]
        return (_Output * len(found))(*found)
