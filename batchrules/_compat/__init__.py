"""Every patch of PyTorch or another library (`table.py`), and every private name that we use."""
