"""Rewrites a JSON Schema in the part of the language that llguidance enforces.

Whatever fits the rewritten schema fits the original. The reverse need not hold: an object gets only
the keys that its schema lists, and a format only the spellings that common validators take.
"""
