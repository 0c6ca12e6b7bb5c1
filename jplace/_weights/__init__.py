"""Host arrays that are kept on a device under a budget: the store."""
