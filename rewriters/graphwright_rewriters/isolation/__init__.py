"""Running untrusted graphs: only allowlisted ops, and only in processes that can be lost."""
