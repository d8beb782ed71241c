"""Speed on a CPU: fusions and other rewrites for TensorFlow's own kernels."""
