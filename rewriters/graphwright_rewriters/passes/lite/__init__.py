"""Passes that turn what TFLite's converter refuses into what it takes."""
