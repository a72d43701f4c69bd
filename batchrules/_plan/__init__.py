"""Finds out how a model can be run, and checks that against ordinary autograd."""
