"""Hopper's products with quantised weights."""
