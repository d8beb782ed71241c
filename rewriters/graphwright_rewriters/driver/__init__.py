"""The stages of a rewrite, which `engine.py` calls in order: plan, edit, emit and verdicts."""
