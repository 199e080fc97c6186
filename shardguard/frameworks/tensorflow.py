"""TensorFlow: no variable caps it, but this one stops it from taking the whole card at its start."""

NAME = "TensorFlow"
VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"
