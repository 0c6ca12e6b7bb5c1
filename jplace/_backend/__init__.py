"""What jplace knows of JAX, XLA and CUDA: devices, their capacity, start-up and error texts."""
