"""The names by which callers and loaders reach into a graph."""
