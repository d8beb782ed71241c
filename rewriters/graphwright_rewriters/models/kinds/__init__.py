"""One file for each kind of model. A kind that is defined here is found without registering."""
