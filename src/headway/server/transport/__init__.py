"""Sockets and HTTP/1.1: the port, its connections, and the limits on what clients may hold."""
