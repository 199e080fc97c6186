"""The cards in this machine and their processes: one module for each vendor, listed in `reader.py`."""
