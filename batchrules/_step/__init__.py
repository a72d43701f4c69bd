"""One vectorised run of a model on some rows of a batch."""
