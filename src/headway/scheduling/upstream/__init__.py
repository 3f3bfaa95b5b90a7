"""How many requests go to an engine that has no priorities of its own."""
