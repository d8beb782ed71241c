"""A MetaGraph cut down to what serves its signatures."""
