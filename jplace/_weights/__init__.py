"""Host arrays that are kept on a device: its one cache, and the store on top of that."""
