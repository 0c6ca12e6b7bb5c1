"""A stand-in for the CUDA driver, on which XLA's real GPU client runs. It is no GPU."""
