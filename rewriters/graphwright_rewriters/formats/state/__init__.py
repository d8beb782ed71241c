"""The values that a model keeps beside its graph: its checkpoint and its assets."""
