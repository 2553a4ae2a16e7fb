"""Matrix products: their tasks, and the formats of their weights."""
