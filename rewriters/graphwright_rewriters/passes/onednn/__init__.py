"""Passes that name oneDNN's kernels, which x86 builds of TensorFlow have."""
