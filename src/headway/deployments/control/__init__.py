"""The control plane, which is off every request's path.

`apps.py` is its client. `Controller` keeps a `ReplicaSet` for each version of each deployment, and
publishes the routing table. `supervision.py` watches replicas, and the controller too.
"""
