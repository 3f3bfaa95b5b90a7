"""The HTTP server.

A request passes `transport/`, `middleware/` and then one of `routes/`, which `app.py` assembles.
`foreground.py` runs the server for `headway serve`, and `gateway.py` in an actor for `serve.run`.
"""
