"""What every request passes before it is routed: tracking, then origins, then its key."""
