"""One module a suite. Each has `CASES`, a dict from a case's name to a function that measures it."""
