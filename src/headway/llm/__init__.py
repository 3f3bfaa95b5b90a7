"""Language models in this process: `LLM`, and the engine behind it and behind the server."""

from headway.engine.params import SamplingParams
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.llm.llm import LLM
from headway.llm.outputs import CompletionOutput, RequestOutput
from headway.scheduling.tokens.sequence import Status as RequestStatus

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "RequestStatus",
    "SamplingParams",
    "StructuredOutputsParams",
]
