"""What users would write without jplace."""
