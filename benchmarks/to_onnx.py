"""Convert a stock export for the peers: SAVED_MODEL MODEL.onnx. This needs `.tools/onnx`."""

import math
import subprocess
import sys

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array


def respell_gelus(graph):
    """ONNX has no erfc. Both peers fuse a GELU in which erfc(-x * c) is 1 + erf(x / sqrt(2))."""
    producers = {name: node for node in graph.node for name in node.output}
    for erfc in [node for node in graph.node if node.op_type == "Erfc"]:
        product = producers[erfc.input[0]]
        [negation] = (producers[name] for name in product.input if name in producers)
        assert (negation.op_type, product.op_type) == ("Neg", "Mul"), f"{erfc.name} is no GELU"
        root, one = f"{erfc.name}/root", f"{erfc.name}/one"
        for name, value in ((root, math.sqrt(2)), (one, 1)):
            graph.initializer.append(from_array(np.array(value, np.float32), name))
        negation.CopyFrom(make_node("Div", [*negation.input, root], negation.output))
        product.CopyFrom(make_node("Erf", negation.output, product.output))
        erfc.CopyFrom(make_node("Add", [*product.output, one], erfc.output))


def main(stock, path):
    options = ["--saved-model", stock, "--output", path, "--opset", "17"]
    subprocess.run([sys.executable, "-m", "tf2onnx.convert", *options], check=True)
    model = onnx.load(path)
    respell_gelus(model.graph)
    onnx.checker.check_model(model)
    onnx.save(model, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
