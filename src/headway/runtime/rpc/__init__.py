"""Typed messages between the processes of a runtime, and the values that they carry."""
