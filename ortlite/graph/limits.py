"""What a model may not exceed. Each limit is far above what real models need."""

MAX_NESTING = 24  # subgraphs and function calls, inside one another
MAX_NODES = 1_000_000  # in all graphs, with functions inlined
MAX_RANK = 32
