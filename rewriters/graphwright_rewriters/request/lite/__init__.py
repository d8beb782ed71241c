"""Making a TFLite file of a result: converting it, and then quantizing that."""
