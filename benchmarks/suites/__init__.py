"""One module a suite, whose `CASES` maps the name of each case to a function that measures it."""
