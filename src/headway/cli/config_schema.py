"""The shape of Ray Serve's config file. Options are checked by the code that Python calls use."""

import reprlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from headway.cli.yaml_file import YamlFile

_EXPECTED = {
    "dict_type": "keys with values",
    "model_type": "keys with values",
    "list_type": 'a list, with "- " before each entry',
    "string_type": "text",
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, given: Any) -> Any:
        """A key with nothing under it counts as absent, but a null `route_prefix` means none."""
        if not isinstance(given, dict):
            return given
        optional = cls.model_fields.keys() - {"route_prefix"}
        return {k: v for k, v in given.items() if v is not None or k not in optional}


class DeploymentSection(_Section):
    """Its other keys are options."""

    model_config = ConfigDict(extra="allow")
    name: str


class AppSection(_Section):
    name: str = "default"
    route_prefix: str | None = None
    import_path: str
    args: dict[str, Any] = {}
    runtime_env: dict[str, Any] = {}
    logging_config: dict[str, Any] | None = None
    deployments: list[DeploymentSection] = []
    external_scaler_enabled: bool = False


class ConfigSections(_Section):
    applications: list[AppSection]
    http_options: dict[str, Any] = {}
    proxy_location: str | None = None
    logging_config: dict[str, Any] | None = None
    grpc_options: dict[str, Any] = {}
    """`serve build` writes these even for an app without gRPC."""
    config_id: str | None = None

    @classmethod
    def parse(cls, file: YamlFile) -> Self:
        try:
            return cls.model_validate({} if file.data is None else file.data)
        except ValidationError as errors:
            # A misspelt key is also a missing one, and the spelling is the cause.
            error = min(errors.errors(), key=lambda each: each["type"] == "missing")
        steps = error["loc"]
        key = next((step for step in reversed(steps) if isinstance(step, str)), "the file")
        if error["type"] == "extra_forbidden":
            known = ", ".join((cls if len(steps) == 1 else AppSection).model_fields)
            problem = f"{key} is not a key here; the keys are {known}"
        elif error["type"] == "missing":
            problem = f"{key} is missing"
        elif key == "[key]" or error["type"] == "invalid_key":
            problem = f"the key {error['input']!r} must be text; quote it"
        else:
            subject = f"each entry of {key}" if steps and isinstance(steps[-1], int) else key
            expected = _EXPECTED.get(error["type"], "true or false")
            problem = f"{subject} must be {expected}; got {reprlib.repr(error['input'])}"
        raise file.error(problem, *steps)
