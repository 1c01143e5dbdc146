from tests.cluster.slurm import cluster, slurm_servers
from tests.storage.servers import bucket, minio

__all__ = ["bucket", "cluster", "minio", "slurm_servers"]
