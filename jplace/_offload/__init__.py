"""`offload`: runs a function whose arrays do not fit its device.

passes/planner.py lists the passes.
"""
