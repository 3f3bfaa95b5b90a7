"""The runtime on a Ray cluster.

Ray places and runs the work, and counts references. Ray has no priorities, so each process holds
its own tasks in order of urgency and submits only a window of them, and each actor runs Headway's
mailbox.

A task goes from `client` to `dispatcher`, through `submission` to Ray, and runs in `worker`.
An actor call goes through `transport`. Only `internals` uses Ray's private API.
"""
