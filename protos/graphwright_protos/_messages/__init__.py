"""Making and serializing messages, on either side of the wire."""
