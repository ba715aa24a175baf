"""The checks that compare a backend's ops with their NumPy definitions."""
