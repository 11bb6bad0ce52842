"""Apple GPUs for glasshost."""
