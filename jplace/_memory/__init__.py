"""The ledger, reservations, models of XLA's pools, and statistics."""
