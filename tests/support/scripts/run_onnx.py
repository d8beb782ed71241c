"""Run a model in ONNX Runtime: MODEL.onnx INPUTS.npz ANSWERS.npz. This needs `.tools/onnx`."""

import sys

import numpy as np
import onnxruntime

model, inputs, answers = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
names = [output.name for output in session.get_outputs()]
np.savez(answers, **dict(zip(names, session.run(names, dict(np.load(inputs))), strict=True)))
