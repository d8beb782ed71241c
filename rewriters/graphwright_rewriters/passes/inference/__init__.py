"""Deployment: freezing, folding and simplifying a graph, for any runtime."""
