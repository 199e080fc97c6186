"""The start-up hook, without frameworks and without Slurm."""
