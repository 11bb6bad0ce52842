"""Other libraries' calling conventions."""
