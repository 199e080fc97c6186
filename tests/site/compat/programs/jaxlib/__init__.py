"""Enough of JAX for the hook to patch. The real frameworks are in tests/frameworks."""
