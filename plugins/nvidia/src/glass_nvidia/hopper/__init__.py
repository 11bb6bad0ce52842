"""Kernels on Hopper's own units: wgmma, which multiplies, and TMA, which loads."""
