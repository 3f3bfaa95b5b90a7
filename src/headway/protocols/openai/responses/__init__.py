"""/v1/responses: OpenAI's Responses API, answered as a chat."""
