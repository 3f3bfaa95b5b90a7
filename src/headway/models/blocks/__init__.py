"""The blocks that models are made of. Backends switch on these types, never on a family.

A block holds sizes and constants but no weights. Its `tensors` lists the weights that it needs,
under the names that backends read them by. Its docstring is the definition of its maths.
"""
