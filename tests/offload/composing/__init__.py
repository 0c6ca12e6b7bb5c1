"""Several functions on one device, experts, and one function on several devices."""
