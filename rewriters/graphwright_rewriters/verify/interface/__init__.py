"""The entry points by which callers run the models, and what to feed and fetch for each."""
