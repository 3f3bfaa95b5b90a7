"""The runtime on one machine.

The driver that starts it runs the *coordinator*, which does the work of Ray's GCS and raylet: it
schedules tasks, manages actors and workers, and counts references to shared objects. Each process's
client talks to the coordinator, and straight to actors. A *launcher* process forks the workers, and
cleans up if the driver dies. The driver replaces a launcher that dies first.

A task goes from `EmbeddedClient.submit` to the `TaskDispatcher`, which queues it in the scheduler
and sends it to a worker's `TaskExecutor`. Its result returns to the `ObjectDirectory`, and from
there to the submitter's `Ref`. There are no worker leases: the coordinator dispatches
every task itself.
"""
