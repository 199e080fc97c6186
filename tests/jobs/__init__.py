"""What runs inside a job: the hook, real frameworks, users' scripts and containers."""
