"""Choosing the precisions for `lower_precision`, which takes running the model.

`search` does so in a checker. `batches` gives it inputs, `bench` the error and the time of any mix,
`costs` those of each layer, and `frontier` the quickest mix for each price of error.
"""
