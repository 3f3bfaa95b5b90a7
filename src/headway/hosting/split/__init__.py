"""A model whose stages are replicas. Its token scheduler runs in one more, which has no layers."""
