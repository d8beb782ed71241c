"""The compiler behind Graphwright.

Everything in this package is private and may change in any release. Use `graphwright`.
"""

__all__: list[str] = []
