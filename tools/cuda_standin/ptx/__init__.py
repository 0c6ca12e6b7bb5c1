"""Turns the PTX that XLA emits into C, and that into a host library, so that kernels compute.

Follows NVIDIA's public "PTX ISA" manual, for the instructions that plain fusions use. Any other
instruction is reported as skipped when it is reached.
"""
