"""Descriptions of a model, and of the difference between two."""
