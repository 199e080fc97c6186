"""The ways to enforce a cap: one module for each framework's variables. `apply.py` lists them."""
