"""The Responses API's stored state. The server keeps it, so that no model has any."""
