"""Where the memory is: reports, the insides of compiled programs, and out-of-memory notes."""
