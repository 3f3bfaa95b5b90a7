"""Checks of the values that users pass in, and the wording of each refusal."""
