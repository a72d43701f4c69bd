"""Clipped sums and stored gradients by every method, side by side. Run with `make bench`."""
