"""TensorFlow Serving's warm-up file. Its messages are declared here as the server declares them."""

import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

FILE = "assets.extra/tf_serving_warmup_requests"
# For each message, its fields: a name, a number, and a type. A list of one type is repeated.
_MESSAGES = {
    "Spec": [("signature_name", 3, None)],
    "Entry": [("key", 1, None), ("value", 2, ".tensorflow.TensorProto")],
    "Predict": [("model_spec", 1, "Spec"), ("inputs", 2, ["Entry"]), ("output_filter", 3, [None])],
    "Examples": [("examples", 1, [bytes])],
    "Input": [("example_list", 1, "Examples")],
    "Regress": [("model_spec", 1, "Spec"), ("input", 2, "Input")],
    "Task": [("model_spec", 1, "Spec"), ("method_name", 2, None)],
    "Multi": [("tasks", 1, ["Task"]), ("input", 2, "Input")],
    **{f"{kind}Log": [("request", 1, kind)] for kind in ("Predict", "Regress", "Multi")},
    "Log": [("regress", 3, "RegressLog"), ("multi", 4, "MultiLog"), ("predict", 6, "PredictLog")],
}


def _log_type():
    needs = ["tensorflow/core/framework/tensor.proto"]
    file = descriptor_pb2.FileDescriptorProto(name="w.proto", package="w", dependency=needs)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, given in fields:
            kind, label = (given[0], 3) if isinstance(given, list) else (given, 1)
            scalar = {None: 9, bytes: 12}.get(kind)
            typed = {"type": scalar} if scalar else {"type": 11, "type_name": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.Default()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("w.Log"))


Log = _log_type()


def predict(signature="", output_filter=(), **inputs):
    entries = [{"key": key, "value": tf.make_tensor_proto(value)} for key, value in inputs.items()]
    spec = {"signature_name": signature}
    request = {"model_spec": spec, "inputs": entries, "output_filter": output_filter}
    return Log(predict={"request": request})


def with_file(folder, *logs):
    (folder / FILE).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / FILE)) as writer:
        for log in logs:
            writer.write(log.SerializeToString())
    return folder


def requests_in(folder):
    records = tf.data.TFRecordDataset(str(folder / FILE)).as_numpy_iterator()
    found = (Log.FromString(record).predict.request for record in records)
    return [(r.model_spec.signature_name, {e.key: e.value for e in r.inputs}) for r in found]
