"""OpenAI's formats, with the fields and routes that vLLM adds to them."""
