"""NVIDIA's cards, as NVML and CUDA's driver see them, and which job has claimed which."""
