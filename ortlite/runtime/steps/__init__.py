"""The kinds of step that a program is made of."""
