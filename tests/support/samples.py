"""What a model is fed for some samples, as read back from the warm-up file that they make."""

import tensorflow as tf

from graphwright import Check
from tests.support.graphs import placeholder, rewrite
from tests.support.saved_models import save_v1
from tests.support.warm_up import requests_in


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def taking(folder, use=tf.identity, **specs):
    """A SavedModel with inputs of these shapes and dtypes, each of which goes through `use`."""

    def make():
        inputs = {key: placeholder(key, *spec) for key, spec in specs.items()}
        return {"serving_default": (inputs, {key: use(x) for key, x in inputs.items()})}

    return save_v1(folder / "model", make)


def requests(model, folder, samples):
    """Each signature that the samples reach, and its inputs."""
    rewrite(model, "", warm_up=True, check=Check(samples=samples), output=folder / "out")
    return [
        (key, {name: tf.make_ndarray(value).tolist() for name, value in inputs.items()})
        for key, inputs in requests_in(folder / "out")
    ]


def feeds(model, folder, samples):
    return [inputs for _, inputs in requests(model, folder, samples)]
