"""The oracle: `Ops` in plain NumPy."""
