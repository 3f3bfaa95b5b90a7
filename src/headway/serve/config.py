"""The classes that options may be given as. A dict of their fields does as well."""

from headway.deployments.http_options import HTTPOptions, ProxyLocation
from headway.scheduling.routing.scaling import AggregationFunction, AutoscalingConfig

__all__ = ["AggregationFunction", "AutoscalingConfig", "HTTPOptions", "ProxyLocation"]
