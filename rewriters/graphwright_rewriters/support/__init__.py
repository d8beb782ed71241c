"""Limits, small algorithms, and the supervision of processes. None of it imports TensorFlow."""
