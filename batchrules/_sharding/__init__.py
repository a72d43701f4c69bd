"""Runs a model under `fully_shard` on ranks that each make their own number of passes."""
