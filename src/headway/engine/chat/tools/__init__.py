"""Tool calls: how they are shown to a model, constrained, and read from its reply."""
