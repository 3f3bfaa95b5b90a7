"""Gathers the figures of a server's deployments and jobs, and shows them to Prometheus."""

from headway.server.metrics.gathering import DeploymentMetrics, MetricsCollector, MetricsSnapshot

__all__ = ["DeploymentMetrics", "MetricsCollector", "MetricsSnapshot"]
