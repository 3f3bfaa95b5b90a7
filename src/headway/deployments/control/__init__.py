"""The control plane, which is off every request's path: the controller, and its client `apps`."""
