"""Which replica takes a call, and how many replicas there are."""
