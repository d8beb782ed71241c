"""The only place where ops run. A graph is untrusted code, so only allowlisted ops ever do."""
