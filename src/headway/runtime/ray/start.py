"""Starts a local Ray, or joins a cluster."""
