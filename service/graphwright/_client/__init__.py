"""The Python interface, and the two backends behind it: this process and a server."""
