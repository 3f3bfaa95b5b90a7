"""Which tokens a model computes next, and which sequences hold its memory."""
