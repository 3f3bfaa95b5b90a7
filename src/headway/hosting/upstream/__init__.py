"""An OpenAI-compatible engine that runs elsewhere, as a deployment."""
