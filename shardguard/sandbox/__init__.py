"""A private, throwaway Slurm cluster on loopback, with stand-in GPU device files."""
