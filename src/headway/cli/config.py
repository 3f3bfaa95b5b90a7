"""`headway serve config.yaml`: the apps and the port that Ray Serve's config file describes."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headway.cli.config_schema import AppSection, ConfigSections
from headway.cli.yaml_file import YamlFile
from headway.deployments.control import apps
from headway.deployments.graph.importing import bind_app, import_target
from headway.deployments.graph.nodes import Deployment
from headway.deployments.http_options import HTTPOptions
from headway.deployments.logging_config import LoggingConfig
from headway.deployments.options import DeploymentOptions, check_option
from headway.deployments.specs import AppSpec
from headway.runtime.assignment import merge_runtime_envs
from headway.runtime.embedded.client import env_vars
from headway.runtime.options import ActorOptions
from headway.runtime.rpc.serialization import users_file
from headway.runtime.session import current_backend


class ServeConfig:
    """Its constructor checks all that can be checked without importing the apps."""

    def __init__(self, path: Path) -> None:
        self._modules_before = set(sys.modules)
        self._file = file = YamlFile(path)
        sections = ConfigSections.parse(file)
        self._apps = sections.applications
        self.app_names = [app.name for app in self._apps]
        with file.locating("logging_config"):
            self.logging_config = LoggingConfig._parse(sections.logging_config)
        with file.locating("proxy_location"):
            is_enabled = HTTPOptions._parse(None, sections.proxy_location)
        with file.locating("http_options"):
            http_options = HTTPOptions._parse(sections.http_options, None)
        if not (is_enabled and http_options):
            key = "http_options" if is_enabled else "proxy_location"
            raise file.error(f"{key} turns HTTP off, but headway serve always opens a port", key)
        self.http_options = http_options
        if sections.grpc_options.get(key := "grpc_servicer_functions"):
            raise file.error(f"{key} needs gRPC, which Headway lacks", "grpc_options", key)
        for index, app in enumerate(self._apps):
            self._check(app, index)

    def prepare_apps(self, others: Mapping[str, object]) -> dict[str, AppSpec]:
        """Imports and builds each app, under its own environment variables. Needs a runtime.

        `others` are bound apps from outside the file, which must be pickled before their modules
        are forgotten. They come last in the result.
        """
        pickled = {name: apps.prepare(root, name)[0] for name, root in others.items()}
        prepared: dict[str, AppSpec] = {}
        last_variables: dict[str, str] = {}
        for index, app in enumerate(self._apps):
            if not current_backend().is_cluster:
                with self._file.locating("applications", index, "runtime_env"):
                    env_vars(app.runtime_env)  # refuses what needs Ray
            if (variables := app.runtime_env.get("env_vars", {})) != last_variables:
                _forget_users_modules(keep=self._modules_before)
            with _environment(last_variables := variables):
                prepared[app.name] = self._prepare(app, index)
        return prepared | pickled

    def _check(self, app: AppSection, index: int) -> None:
        file, here, earlier = self._file, ("applications", index), self._apps[:index]
        if app.name in self.app_names[:index]:
            raise file.error(f"two apps have the name {app.name!r}", *here, "name")
        if app.route_prefix and app.route_prefix in (each.route_prefix for each in earlier):
            problem = f"two apps have the route_prefix {app.route_prefix}"
            raise file.error(problem, *here, "route_prefix")
        if app.external_scaler_enabled:
            key = "external_scaler_enabled"
            raise file.error(f"{key} must be false; use autoscaling_config", *here, key)
        with file.locating(*here):
            check_option("name", app.name)
            if app.route_prefix is not None:
                check_option("route_prefix", app.route_prefix)
            ActorOptions().updated({"runtime_env": app.runtime_env})
        with file.locating(*here, "logging_config"):
            LoggingConfig._parse(app.logging_config)
        for number, each in enumerate(app.deployments):
            if each.name in (other.name for other in app.deployments[:number]):
                problem = f"two deployments have the name {each.name!r}"
                raise file.error(problem, *here, "deployments", number)
            with file.locating(*here, "deployments", number):
                DeploymentOptions().updated(each.model_extra or {})

    def _prepare(self, app: AppSection, index: int) -> AppSpec:
        file, here = self._file, ("applications", index)
        options = {each.name: each.model_extra or {} for each in app.deployments}

        def override(name: str, deployment: Deployment) -> Deployment:
            return _under(app.runtime_env, deployment.options(**options.get(name, {})))

        target = app.import_path if ":" in app.import_path else _with_colon(app.import_path)
        with file.locating(*here, "import_path"):
            found = import_target(target)
        with file.locating(*here, "args"):
            root = bind_app(found, target, app.args)
        prefix = app.route_prefix if "route_prefix" in app.model_fields_set else ...
        logging_config = self.logging_config if app.logging_config is None else app.logging_config
        with file.locating(*here):
            spec, _ = apps.prepare(root, app.name, prefix, logging_config, override)
        names = [each.key.deployment for each in spec.deployments]
        for number, name in enumerate(options):
            if name not in names:
                problem = f"{target} has no deployment of the name {name!r}; it has {names}"
                raise file.error(problem, *here, "deployments", number, "name")
        return spec


def _with_colon(import_path: str) -> str:
    """Ray Serve also takes `package.module.app`."""
    return ":".join(import_path.rsplit(".", 1))


def _under(runtime_env: Mapping[str, Any], deployment: Deployment) -> Deployment:
    """Gives a deployment its app's `runtime_env`. Its own keys and variables win."""
    if not runtime_env:
        return deployment
    options = deployment.ray_actor_options
    merged = merge_runtime_envs(runtime_env, options.get("runtime_env"))
    return deployment.options(ray_actor_options=options | {"runtime_env": merged})


def _forget_users_modules(keep: set[str]) -> None:
    """The next import runs them again, since they may have read environment variables."""
    for name in sys.modules.keys() - keep:
        file = users_file(sys.modules[name])
        if file and not {"site-packages", "dist-packages"} & set(Path(file).parts):
            del sys.modules[name]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
