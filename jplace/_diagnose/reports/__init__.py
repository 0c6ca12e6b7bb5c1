"""Reports on live arrays, and the peak of a block of code."""
