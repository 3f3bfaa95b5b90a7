"""The engines of language models and encoders: plain objects in one process, with no HTTP."""
