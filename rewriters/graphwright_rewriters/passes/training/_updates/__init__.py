"""Recognising the update of a variable by its algebra, for `fuse_updates`."""
