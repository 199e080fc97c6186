"""Checks that need a real GPU: `make test-gpu`, or the archive of `make gpu-kit`. table.py lists them."""
