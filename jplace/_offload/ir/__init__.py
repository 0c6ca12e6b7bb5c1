"""The data that the passes work on: a graph of nodes, and a program of steps."""
