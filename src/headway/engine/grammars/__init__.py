"""Holds replies to grammars, with llguidance.

A grammar is a user's program, and can overflow a stack or fill memory, both as it compiles and
in any mask. So each is compiled and followed in a *worker*: a child process with limits.
"""
