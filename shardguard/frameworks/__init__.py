"""One module for each framework, listed in `table.py`. The hook loads them, so they run on Python 3.6."""
