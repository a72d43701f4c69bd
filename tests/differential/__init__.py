"""Differential tests of whole programs. `python -m differential --help` shows the long mode."""
