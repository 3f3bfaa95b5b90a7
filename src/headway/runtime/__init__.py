"""Tasks, actors and objects, with Ray's programming model and Headway's urgency.

Each of these imports only those below it:

    api/              the public functions, decorators and handles; `init` chooses a backend
    embedded/, ray/   the two backends
    core/             what every driver and worker runs, on either backend
    rpc/              typed messages, and the serialization of values
    *.py              the interface between the API, the backends and the packages above
"""
