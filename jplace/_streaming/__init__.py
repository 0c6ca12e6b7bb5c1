"""`offload`: runs a function whose arrays do not fit its device. planner.py lists the passes."""
