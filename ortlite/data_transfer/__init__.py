"""data_transfer."""
