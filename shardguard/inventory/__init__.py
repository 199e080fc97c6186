"""A node's GPUs and their shards."""
