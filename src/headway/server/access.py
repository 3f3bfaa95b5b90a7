"""Who may use which path, on a server that has keys."""

from enum import Enum, auto


class Access(Enum):
    OPEN = auto()
    """Load balancers and browsers fetch these, and cannot send a key."""
    ADMIN = auto()
    """These describe every tenant's work."""
    ANY_KEY = auto()


def access_to(path: str) -> Access:
    """A path that is not `ANY_KEY` is the server's own, and never goes to a user's app."""
    path = path.removesuffix("\n")  # the router's patterns end in $, which overlooks one
    if path in ("/health", "/dashboard", "/dashboard/") or path.startswith("/dashboard/static/"):
        return Access.OPEN
    if path in ("/status", "/metrics") or path.startswith("/dashboard/"):
        return Access.ADMIN
    return Access.ANY_KEY
