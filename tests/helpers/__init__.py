"""What the tests share: clusters, caches, cases and the simulated libraries."""
