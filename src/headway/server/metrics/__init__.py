"""Gathers the figures of a server's deployments and jobs, and shows them to Prometheus."""

from headway.server.metrics.gathering import DeploymentFigures, Metrics, Snapshot

__all__ = ["DeploymentFigures", "Metrics", "Snapshot"]
