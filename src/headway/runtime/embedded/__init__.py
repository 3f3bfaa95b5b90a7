"""The runtime on one machine.

The driver that starts it runs the *coordinator*, which does the work of Ray's GCS and raylet: it
schedules tasks, manages actors and workers, and counts references to shared objects. Each process's
client talks to the coordinator, and straight to actors. A *launcher* process forks the workers, and
cleans up if the driver dies. The driver replaces a launcher that dies first.

There are no worker leases, and `client.coordinator.NAME(...)` ends at a handler that the end of
`coordinator.py` names. A task goes:

    EmbeddedClient.submit -> submit_task -> TaskDispatcher, which queues it in the TaskScheduler
    -> run_task -> the worker's TaskExecutor -> task_done -> ObjectDirectory.settle
    -> object_ready -> ObjectTable.settle, which gives the `Ref` its value and so ends `get`
"""
