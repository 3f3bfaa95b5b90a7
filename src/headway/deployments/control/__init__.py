"""The control plane: it starts, watches, replaces and scales replicas."""
