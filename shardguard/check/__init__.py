"""What `shardguard check --job` runs inside its job."""
