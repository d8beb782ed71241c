"""The `graphwright.v1` contract: its messages, its service and its errors."""
