"""The HTTP server: routes, urgency headers, keys and connections."""
