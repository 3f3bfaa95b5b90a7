"""The fields that ask for a reply of some shape: OpenAI's, and vLLM's old and new."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from headway.engine.structured_outputs import StructuredOutputsParams
from headway.exceptions import InvalidRequest, renamed_fields
from headway.protocols.body import Body, Fields, Unsupported
from headway.protocols.parsing import Json, Strings, expects

_GUIDED = ("json", "regex", "choice", "grammar")
Schema = Annotated[Json | str, expects("a JSON Schema")]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None
    """Its `schema` is always enforced, whatever `strict` says."""


class StructuredOutputs(Fields):
    unsupported: ClassVar[Unsupported] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None


class ShapedBody(Body):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    @property
    def has_grammar(self) -> bool:
        return bool(self._shapes())

    @property
    def shape_field(self) -> str:
        """The one that an error about the shape should name."""
        return next(iter(self._shapes()), "structured_outputs")

    def shape(self) -> StructuredOutputsParams | None:
        shapes = self._shapes()
        if len(shapes) > 1:
            raise InvalidRequest(f"give only one of {' and '.join(shapes)}", self.shape_field)
        with renamed_fields({"structured_outputs": self.shape_field}):
            return StructuredOutputsParams(**shapes[self.shape_field]) if shapes else None

    def _shapes(self) -> dict[str, dict[str, Any]]:
        shapes: dict[str, dict[str, Any]] = {}
        if self.response_format.type == "json_object":
            shapes["response_format"] = {"json_object": True}
        elif self.response_format.type == "json_schema":
            if (schema := (self.response_format.json_schema or {}).get("schema")) is None:
                field = "response_format.json_schema.schema"
                raise InvalidRequest(f"{field} is required", field)
            shapes["response_format"] = {"json": schema}
        if given := self.structured_outputs.model_dump(by_alias=True, exclude_defaults=True):
            shapes["structured_outputs"] = given
        for kind in _GUIDED:
            if (value := getattr(self, f"guided_{kind}")) is not None:
                shapes[f"guided_{kind}"] = {kind: value}
        return shapes
