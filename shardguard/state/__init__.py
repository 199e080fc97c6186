"""What is kept under `state_dir`."""
