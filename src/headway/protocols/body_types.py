"""The type that checks each model route's body."""

from headway.protocols.anthropic.body import CountTokensBody, MessagesBody
from headway.protocols.body import Body
from headway.protocols.encoders import EmbeddingsBody, RerankBody
from headway.protocols.infill import InfillBody
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.completions import CompletionBody
from headway.protocols.openai.responses.body import ResponsesBody
from headway.protocols.openai.tokens import DetokenizeBody, TokenizeBody

BODY_TYPES: dict[str, type[Body]] = {
    "chat": ChatBody,
    "completions": CompletionBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "count_tokens": CountTokensBody,
    "infill": InfillBody,
    "embeddings": EmbeddingsBody,
    "rerank": RerankBody,
    "tokenize": TokenizeBody,
    "detokenize": DetokenizeBody,
}
