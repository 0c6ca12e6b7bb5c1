"""Spreads a graph over several devices. Each then gets a program of its own."""
