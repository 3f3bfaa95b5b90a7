"""What the commands do as clients of a server."""
