"""Step 4: the ways in which a model is run."""
