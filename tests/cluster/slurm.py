"""A real Slurm of two nodes, on loopback, with a munge of its own."""

import getpass
import os
import secrets
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.projects import wait_for
from tests.storage.servers import free_port, program, running

NODES = "n1", "n2"
_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=usual Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def jobs(states="all", field="%i"):
    """Newest last."""
    return slurm("squeue", "-h", f"--states={states}", "--sort=i", f"--format={field}").split()


def wait_until_idle():
    def idle():
        found = subprocess.run(["sinfo", "-hN", "-p", "usual", "-o", "%t"], capture_output=True)
        return found.stdout.split() == [b"idle"] * len(NODES)

    wait_for(idle)


@pytest.fixture(scope="module")
def slurm_servers():
    munged, slurmctld, slurmd, _ = map(program, ["munged", "slurmctld", "slurmd", "sbatch"])
    with ExitStack() as stack:
        # Not under pytest's folder, since the path of a socket must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        (folder / "key").chmod(0o600)
        host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
        text = _CONFIG.format(folder=folder, host=host, ports=ports, user=getpass.getuser())
        (folder / "slurm.conf").write_text(text)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
        stack.enter_context(running([munged, "--foreground", *flags], folder / "munged.txt"))
        wait_for((folder / "munge").exists)
        stack.enter_context(running([slurmctld, "-D"], folder / "slurmctld.txt"))
        for node in NODES:
            stack.enter_context(running([slurmd, "-D", "-N", node], folder / f"{node}.txt"))
        wait_until_idle()
        yield folder


@pytest.fixture
def cluster(slurm_servers):
    yield
    slurm("scancel", f"--user={getpass.getuser()}")
    wait_until_idle()
