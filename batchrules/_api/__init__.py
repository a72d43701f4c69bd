"""The public functions: their arguments, their consumers and their results."""
