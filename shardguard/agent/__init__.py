"""Root's resident processes on a node with shards."""
