"""Passes that gather nodes into the units that a back end makes one kernel of."""
