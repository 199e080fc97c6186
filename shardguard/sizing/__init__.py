"""From gigabytes to shards, and from a peak to advice. The hook loads a part, so this imports nothing."""
