"""Factored per-sample gradients and their formulas. They know nothing of models.

In shape comments B counts samples and T a sample's tokens. A parameter is a matrix [R, C]: its
first dimension, and all the others. A vector is one row.
"""
