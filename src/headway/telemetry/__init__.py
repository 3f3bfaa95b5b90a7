"""Counters, timers, logs and traces."""
