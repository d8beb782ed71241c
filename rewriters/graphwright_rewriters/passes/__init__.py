"""The passes, one to a file. The catalogue finds any `Pass` below this package by itself."""
