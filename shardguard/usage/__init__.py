"""What ended jobs used of their GPUs, from Slurm's accounting or from Prometheus."""
