"""Tokenizes shards into chunks."""
