"""Files by URL. Shards and stores are both reached through `storage_for`."""

from data_assets.errors import DataAssetsError
from data_assets.storage.base import Entry, Storage
from data_assets.storage.local import LocalStorage

__all__ = ["Entry", "Storage", "is_remote", "storage_for"]

_LOCAL = LocalStorage()


def is_remote(url: str) -> bool:
    return "://" in url


def storage_for(url: str) -> Storage:
    if is_remote(url):
        raise DataAssetsError(f"{url} is not a local path. Copy the files to a mounted folder.")
    return _LOCAL
