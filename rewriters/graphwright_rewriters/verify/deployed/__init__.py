"""The second model as its user runs it: in each runtime of its target, with default settings."""
