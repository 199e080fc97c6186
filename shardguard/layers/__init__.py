"""The ways to enforce a cap: one module for each name in `settings.LAYERS`, with a `LAYER` in it."""
