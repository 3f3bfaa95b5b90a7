"""What every process of a runtime has, on either backend: its refs, its calls to actors, and the
code that hosts an actor.

A backend supplies the *hub* that a client sends its requests to, and the *transport* to actors.
"""
