"""Passes that make a graph smaller, or give it the form that later passes expect."""
