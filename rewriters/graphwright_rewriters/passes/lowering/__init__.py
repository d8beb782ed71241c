"""Passes that turn a graph into another kind of program, and so end a pipeline."""
