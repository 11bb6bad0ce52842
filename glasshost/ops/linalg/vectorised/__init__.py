"""Linear algebra compiled for the CPU: with a problem in each lane, or looped along its rows."""
