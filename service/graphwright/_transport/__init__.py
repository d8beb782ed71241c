"""How requests, files and errors travel between a client, a server and a worker."""
