"""The Python interface, and the two backends behind it: this machine and a server."""
