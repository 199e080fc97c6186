"""The ways to enforce a cap. Each name in `settings.LAYERS` is a module with two functions.

`apply` writes the layer into a task's environment. `audit` gives, for each program that the layer holds at a
launch, what has since undone that in an environment, or "".
"""
