import pytest
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

from tests.clients.models import CHAT, EMBEDDER

TEXTS = [
    "The bakery on Mill Lane sells rye bread.",
    "The ferry to the island is called the Marigold.",
    "The library closes at six on Fridays.",
]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_query_is_answered_from_the_right_document(server, streaming):
    connection = {"api_base": f"{server.url}/v1", "api_key": "none"}
    llm = OpenAILike(model=CHAT, is_chat_model=True, temperature=0, max_tokens=40, **connection)
    embedder = OpenAILikeEmbedding(model_name=EMBEDDER, **connection)
    documents = [Document(text=text) for text in TEXTS]
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
    engine = index.as_query_engine(llm=llm, similarity_top_k=1, streaming=streaming)
    answer = engine.query("What is the name of the ferry?")
    assert [node.text for node in answer.source_nodes] == [TEXTS[1]]
    assert "Marigold" in str(answer)
