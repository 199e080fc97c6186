"""This machine as a Slurm node: the site's line, `state_dir`, the inventory, and the jobs on it."""
