"""How small and how close a quantized model is."""

import numpy as np


def size(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def least_cosine(expected, actual, mask):
    """Of the sentences' embeddings, which pool their tokens."""
    old, new = ((tokens * mask[..., None]).sum(1) for tokens in (expected, actual))
    lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
    return ((old * new).sum(1) / lengths).min()
