"""Samples from files: text, arrays and images. Each reader gives feeds, in a seeded order."""
