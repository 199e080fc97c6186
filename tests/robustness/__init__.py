"""Long runs, random input and other toolchains."""
