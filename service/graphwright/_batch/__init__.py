"""Rewriting every model in a store."""
