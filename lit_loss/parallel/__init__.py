"""One tensor over several ranks: a sequence in slices, a vocabulary in shards, and a head whose weight is elsewhere."""
