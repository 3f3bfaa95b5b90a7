"""Sharing one machine's hardware: its cores, memory and GPUs, and turns on them."""
