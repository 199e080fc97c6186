"""Keeps a released import path working. The code is in `gpus/` and `node/`."""
