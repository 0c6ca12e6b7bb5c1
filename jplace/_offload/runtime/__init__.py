"""Runs a program: its launches, copies and host loops."""
