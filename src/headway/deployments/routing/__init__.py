"""The caller's side of a deployment: handles, routers and responses."""
