"""Every decision about who goes next.

Nothing here has a thread, a socket, a tensor or a clock. Events and the time go in and decisions
come out, so tests and simulations run the same code as a server.
"""
