"""Lowering: turning a graph into another kind of program, which ends a pipeline."""
