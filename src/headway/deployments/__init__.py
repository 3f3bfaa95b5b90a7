"""Replicas, handles and graphs, on the task runtime."""
