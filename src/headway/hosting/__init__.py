"""Models as deployments."""
