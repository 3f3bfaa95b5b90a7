"""The runtime on a Ray cluster.

Ray places and runs the work, and counts references. Ray has no priorities, so each process holds
its own tasks in order of urgency and submits only a window of them, and each actor runs Headway's
mailbox.

A task goes:

    RayClient.submit -> RayDispatcher, which holds it until the window has room -> Ray
    -> worker.run_task, or run_batch for short tasks -> Ray -> RefWatcher -> RayDispatcher
    -> ObjectTable.settle, which gives the `Ref` its value and so ends `get`

So a `Ref` exists before Ray has heard of its task, and is not a `ray.ObjectRef`. An actor call goes
through `transport`. Only `internals` uses Ray's private API.
"""
