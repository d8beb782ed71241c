"""Smaller models: quantization, which trades accuracy for size."""
