"""The passes that trade accuracy for size. Their results are approximate."""
