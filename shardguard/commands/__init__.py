"""The `shardguard` command: one module for each subcommand. The launch path imports none of them."""
