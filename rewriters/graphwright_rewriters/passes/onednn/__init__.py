"""x86 processors: the kernels of oneDNN, which TensorFlow has on those."""
