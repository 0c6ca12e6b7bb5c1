"""What reports and estimates cost."""
