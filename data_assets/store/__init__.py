"""The store's format, as docs/store.md describes it."""

from data_assets.store.store import FORMAT, Record, Store, checksum, digest

__all__ = ["FORMAT", "Record", "Store", "checksum", "digest"]
