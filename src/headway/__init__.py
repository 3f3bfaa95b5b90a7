"""Headway serves models so that urgent requests never wait behind bulk work."""

from headway import exceptions
from headway.urgency import Urgency, current_urgency, urgency

__all__ = ["Urgency", "current_urgency", "exceptions", "urgency"]
__version__ = "0.1.0"
