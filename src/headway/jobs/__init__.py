"""Durable batch jobs. Their lines are ordinary requests at bulk priority."""
