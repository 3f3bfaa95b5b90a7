"""The engine for embedders and rerankers: a plain in-process object, with no HTTP."""
