"""Each job's use of GPU memory, measured from outside it: what `status` shows and `watch` acts on."""
