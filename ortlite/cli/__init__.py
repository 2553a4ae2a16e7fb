"""The command line: arguments and display only.

Private: nothing here is part of the public API.
"""
