"""Options that an app, or the whole of Serve, gives to deployments that do not set them."""

from dataclasses import replace

from headway.deployments.logging_config import LoggingConfig
from headway.deployments.specs import AppSpec


def with_default_logging(app: AppSpec, config: LoggingConfig | None) -> AppSpec:
    deployments = [
        spec
        if spec.options.logging_config or not config
        else replace(spec, options=replace(spec.options, logging_config=config))
        for spec in app.deployments
    ]
    return replace(app, deployments=deployments)
