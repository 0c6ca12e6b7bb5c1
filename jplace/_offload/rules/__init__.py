"""What the passes know of each op. table.py has a row for each."""
