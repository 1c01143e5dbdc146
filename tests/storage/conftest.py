from tests.storage.servers import bucket, minio, remote

__all__ = ["bucket", "minio", "remote"]
