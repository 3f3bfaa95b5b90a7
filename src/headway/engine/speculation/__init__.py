"""Guesses at a reply's next tokens, which one step verifies together. No guess changes a reply."""
