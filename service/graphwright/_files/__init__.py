"""Models as people store them, from the disk to a request, and results back to the disk."""
