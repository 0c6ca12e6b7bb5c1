"""Help on running out of memory: what failed, why, and the ways out that fit."""
