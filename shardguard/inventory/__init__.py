"""A node's GPUs by Slurm's index: shard count, type, memory and UUID."""
