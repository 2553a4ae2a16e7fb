"""Passes that spell an operator in more basic ones."""
