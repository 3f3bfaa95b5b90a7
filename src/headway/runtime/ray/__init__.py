"""The runtime on a Ray cluster."""
