"""The handlers: models, users' apps, files and batches, metrics and the OpenAPI document."""
