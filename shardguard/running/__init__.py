"""A running job as a command finds it: the decision for it, and the variables that pass its cap on."""
