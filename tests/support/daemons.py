"""A real sshd and a real one-node Slurm on loopback, with configs and keys made for one test."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from support.hosts import PATIENCE, free_port


def program(name):
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


@contextlib.contextmanager
def _daemon(command, log, ready, env=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent, env=env
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def sshd(folder):
    """Yields an ssh config in which `node-*` is this server and `down` is a closed port."""
    server, port = program("sshd"), free_port()
    program("ssh")
    for key in ("host", "user"):
        keygen = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(keygen, check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # its empty chroot, which a service manager makes
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\n"
        f"HostKey {folder}/host\n"
        f"AuthorizedKeysFile {folder}/user.pub\n"
        f"SetEnv HOME={folder}\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPermitUserRC no\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Host down\n  Port {free_port()}\n"
        f"Host *\n  HostName 127.0.0.1\n  Port {port}\n  IdentityFile {folder}/user\n"
        f"  IdentitiesOnly yes\n  IdentityAgent none\n  UserKnownHostsFile {folder}/known_hosts\n"
    )
    command = [server, "-D", "-e", "-f", folder / "sshd_config"]
    with _daemon(command, folder / "sshd.log", lambda: _listens(port)):
        yield folder / "ssh_config"


class Slurm:
    def __init__(self, conf):
        self.env = {"SLURM_CONF": str(conf)}

    def __call__(self, command, check=True):
        options = {"env": os.environ | self.env, "capture_output": True, "text": True}
        return subprocess.run(shlex.split(command), check=check, **options).stdout.strip()


@contextlib.contextmanager
def slurm(folder):
    """Yields a `Slurm`. Its partition `urgent` pre-empts jobs in the default one."""
    munged, controller, worker = map(program, ("munged", "slurmctld", "slurmd"))
    program("sbatch")
    if os.geteuid() != 0:
        pytest.skip("slurmd needs root")
    key, munge = folder / "munge.key", folder / "munge.socket"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={getpass.getuser()}
AuthInfo=socket={munge},cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait={PATIENCE}
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
""")
    cluster = Slurm(folder / "slurm.conf")
    env = os.environ | cluster.env
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]

    def idle():
        return cluster("sinfo --noheader --partition=main --format=%T", check=False) == "idle"

    with (
        _daemon(
            [munged, "-F", "--force", f"--socket={munge}", *files],
            folder / "munged.log",
            munge.exists,
        ),
        _daemon([controller, "-D"], folder / "slurmctld.log", lambda: True, env),
        _daemon([worker, "-D", "-N", "localhost"], folder / "slurmd.log", idle, env),
    ):
        try:
            yield cluster
        finally:
            for job in cluster("squeue --noheader --format=%i").split():
                cluster(f"scancel --signal=KILL {job}", check=False)
            deadline = time.monotonic() + 30
            while cluster("squeue --noheader") and time.monotonic() < deadline:
                time.sleep(0.2)


@contextlib.contextmanager
def s3_server(folder, port):
    """rclone serves each folder in `folder` as a bucket. Yields a client's environment."""
    address, key = f"127.0.0.1:{port}", "isotrain-test"
    command = [program("rclone"), "serve", "s3", folder, "--addr", address]
    command += ["--auth-key", f"{key},{key}", "--config", ""]
    with _daemon(command, folder / "rclone.log", lambda: _listens(port)):
        yield {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": key,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
