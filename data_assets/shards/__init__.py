"""Finding shards, indexing them and reading their members."""
