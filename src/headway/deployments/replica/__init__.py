"""Inside a replica: it runs a deployment's methods and HTTP routes."""
