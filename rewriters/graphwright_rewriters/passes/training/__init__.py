"""Passes that keep a graph fit for training."""
