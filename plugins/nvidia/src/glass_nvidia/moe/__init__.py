"""A mixture-of-experts layer on Hopper."""
