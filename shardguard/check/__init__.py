"""The parts of `shardguard check`, and what `check --job` runs inside its job."""
