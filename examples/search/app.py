"""Search and chat over a folder: `DOCUMENTS=~/notes headway serve examples/search/app.py:app`."""

import asyncio
import os
import textwrap
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse

import headway
from headway import serve

SUFFIXES = (".md", ".rst", ".txt")
PASSAGE_CHARACTERS = 600
CANDIDATES, BEST = 20, 3  # passages to rerank, and to answer from

Question = Annotated[str, Query(min_length=1, max_length=1000)]
api = FastAPI()


@headway.remote(priority="bulk")
def split(folder: Path, path: Path) -> list[dict]:
    words = path.read_text(encoding="utf-8-sig", errors="replace").split()
    texts = textwrap.wrap(" ".join(words), PASSAGE_CHARACTERS)
    return [{"source": str(path.relative_to(folder)), "text": text} for text in texts]


@serve.deployment(priority="interactive")
@serve.ingress(api)
class Search:
    async def __init__(self, folder: Path, embedder, reranker, llm):
        if not folder.is_dir():
            raise NotADirectoryError(f"set DOCUMENTS to a folder; there is none at {folder}")
        self.folder, self.embedder, self.reranker, self.llm = folder, embedder, reranker, llm
        self.indexing = asyncio.Lock()
        await self.index()

    @api.post("/index")
    async def index(self):
        """Reads the folder again. Until that is done, questions use the old index."""
        async with self.indexing:
            with headway.urgency("bulk"):
                paths = await asyncio.to_thread(sorted, self.folder.rglob("*"))
                paths = [path for path in paths if path.suffix in SUFFIXES and path.is_file()]
                files = await asyncio.gather(*(split.remote(self.folder, path) for path in paths))
                passages = [passage for file in files for passage in file]
                vectors = await self.embed([passage["text"] for passage in passages])
            self.passages, self.vectors = passages, vectors
        return {"documents": len(paths), "passages": len(passages)}

    @api.get("/search")
    async def search(self, q: Question):
        """The passages that best answer the question."""
        passages, vectors = self.passages, self.vectors  # a re-index may end during this call
        if not passages:
            raise HTTPException(404, "the index is empty: add documents, then POST /index")
        (query,) = await self.embed([q])
        nearest = [passages[row] for row in np.argsort(-(vectors @ query))[:CANDIDATES]]
        reply = await self.reranker.rerank.remote(query=q, documents=nearest, top_n=BEST)
        return [nearest[result["index"]] for result in reply["results"]]

    @api.get("/ask")
    async def ask(self, q: Question):
        """Streams an answer, and then its sources."""
        passages = await self.search(q)
        notes = "\n\n".join(passage["text"] for passage in passages)
        prompt = f"{notes}\n\nAnswer briefly from the text above: {q}"
        chunks = self.llm.chat.options(stream=True).remote(
            messages=[{"role": "user", "content": prompt}], max_tokens=128, temperature=0
        )

        async def answer():
            async for chunk in chunks:
                yield chunk["choices"][0]["delta"].get("content") or ""
            yield f"\n\nSources: {', '.join(dict.fromkeys(p['source'] for p in passages))}\n"

        return StreamingResponse(answer(), media_type="text/plain")

    async def embed(self, texts: list[str]) -> np.ndarray:
        vectors = []
        for start in range(0, len(texts), 64):
            reply = await self.embedder.embeddings.remote(input=texts[start : start + 64])
            vectors += [np.float32(item["embedding"]) for item in reply["data"]]
        return np.array(vectors)


app = Search.bind(
    Path(os.environ.get("DOCUMENTS", "docs")).expanduser().resolve(),
    serve.model("sentence-transformers/all-MiniLM-L6-v2"),
    serve.model("cross-encoder/ms-marco-MiniLM-L6-v2"),
    serve.model(os.environ.get("CHAT_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")),
)
