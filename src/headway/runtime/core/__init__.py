"""What every driver and worker runs, on either backend: its refs, its calls to actors, and the code
that hosts an actor.

A backend supplies the *coordinator* that a client sends its requests to, the *transport* to actors,
and the *object store*.
"""
