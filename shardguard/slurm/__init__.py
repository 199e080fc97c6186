"""What Slurm says about a job, and how its releases differ in saying it."""
