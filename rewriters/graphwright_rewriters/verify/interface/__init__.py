"""Step 1: the ways in which callers run the models, and what to feed and fetch for each."""
