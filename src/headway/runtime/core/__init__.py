"""What every driver and worker runs, on either backend: its refs, its calls to actors, and the code
that hosts an actor.

A backend supplies the *coordinator* that a client sends its requests to, the *transport* to actors,
and the *object store*.

An actor call goes from `CoreClient.call` to the `ActorCaller`, which sends it straight to the
actor's `ActorServer`. An `ActorHost` runs it, and the reply returns to settle the caller's `Ref`.
"""
