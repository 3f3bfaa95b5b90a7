"""Which task or actor call runs next, and on what resources."""
