"""Passes that prepare a graph for deployment."""
