"""Run both scripts of `deploy/` under real Slurm, on two nodes that this machine plays. CI does not run this.

    apt-get install slurmctld slurmd slurm-client munge iproute2 openssl
    sudo .venv/bin/python tests/run_under_slurm.py [FOLDER]

Slurm runs in namespaces of its own, with loopback as its only network, and ends with this script. The GPUs are
empty files, so the jobs compute on the CPU. FOLDER, which must be new, keeps the logs.
"""

import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT
from support.commands import PARTS, ROW_BY_ROW, JobFolder, until

HOST, ADDRESS = "localhost", "127.0.0.2"
NODES = ("one", "two")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
ONE_NODE, CLUSTER = "slurm.sbatch", "slurm-cluster.sbatch"

CONFIGURATION = """
ClusterName=headrace
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
NodeName=one NodeHostname={host} NodeAddr={address} Port=17001 CPUs=64 RealMemory=262144 Gres=gpu:4
NodeName=two NodeHostname={host} NodeAddr={address} Port=17002 CPUs=64 RealMemory=262144 Gres=gpu:4
PartitionName=all Nodes=one,two Default=YES State=UP
"""


def output(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def start_slurm(folder):
    folder.mkdir()
    output("hostname", HOST)
    output("ip", "link", "set", "lo", "up")
    output(
        "ip", "address", "add", f"{ADDRESS}/8", "dev", "lo"
    )  # Slurm resolves no name with 127.0.0.1 alone.
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=HOST, address=ADDRESS))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").touch()
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    output("munged", "--force", f"--socket={folder}/munge.socket", *files)
    output("slurmctld")
    for node in NODES:
        output("slurmd", "-N", node)
    until(lambda: output("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(NODES))


class Submitted:
    """A job that waits half-way until `release` is called."""

    def __init__(self, folder, script, *flags):
        self.job, self.log = JobFolder(folder), folder / "slurm.log"
        self.job.gate.touch()
        size = ["--ntasks-per-node=1"] if script == CLUSTER else []
        command = ROOT / "deploy" / script, self.job.file, *ROW_BY_ROW, *flags
        self.id = output("sbatch", "--parsable", f"--output={self.log}", f"--chdir={folder}", *size, *command)

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", output("scontrol", "show", "job", self.id))[1]

    def wait_until_half_done(self):
        until(lambda: self.job.is_half_done() or self.field("JobState") in ENDED)
        assert self.field("JobState") == "RUNNING", self.log.read_text()

    def requeue(self):
        output("scontrol", "requeue", self.id)
        until(lambda: self.field("JobState") == "PENDING")
        assert self.job.card()["status"] == "interrupted", self.job.card()["status"]
        self.release()
        output("scontrol", "update", f"JobId={self.id}", "StartTime=now")

    def release(self):
        self.job.gate.unlink()

    def scheduler(self):
        return re.search(r"tls://[\w.]+:\d+", self.log.read_text())[0]

    def assert_ends_with(self, status):
        until(lambda: self.field("JobState") in ENDED)
        log = self.log.read_text()
        assert self.field("ExitCode") == f"{status}:0", f"{self.field('ExitCode')}\n{log}"
        assert "Traceback" not in log, log
        if status == 0:
            self.job.assert_right()

    def assert_resumed(self):
        self.assert_ends_with(0)
        assert self.field("Restarts") == "1"
        assert self.job.card()["parts_resumed"] >= PARTS // 2


def two_cluster_jobs_at_once_and_one_is_requeued(folder):
    kept, requeued = Submitted(folder / "kept", CLUSTER), Submitted(folder / "requeued", CLUSTER)
    kept.wait_until_half_done()
    requeued.wait_until_half_done()
    assert kept.field("JobState") == "RUNNING"
    assert kept.field("BatchHost") == requeued.field("BatchHost")
    assert kept.scheduler() != requeued.scheduler()
    kept.release()
    requeued.requeue()
    kept.assert_ends_with(0)
    assert len(kept.job.card()["workers"]) == len(NODES)
    requeued.assert_resumed()


def a_job_on_one_node_is_requeued(folder):
    submitted = Submitted(folder, ONE_NODE)
    submitted.wait_until_half_done()
    submitted.requeue()
    submitted.assert_resumed()


def the_signal_before_the_time_limit_stops_a_run_in_order(folder):
    for script in (ONE_NODE, CLUSTER):
        submitted = Submitted(folder / script, script, "--direct")
        submitted.wait_until_half_done()
        signal = re.search(r"--signal=B:(\w+)", (ROOT / "deploy" / script).read_text())[1]
        output("scancel", "--batch", f"--signal={signal}", submitted.id)
        submitted.assert_ends_with(130)
        assert submitted.job.card()["status"] == "interrupted"


def a_job_ends_with_the_status_of_its_run(folder):
    for script in (ONE_NODE, CLUSTER):
        Submitted(folder / f"failed-{script}", script, "--direct", "-p", "trouble=bug").assert_ends_with(1)
        Submitted(folder / f"refused-{script}", script, "-p", "no_such=1").assert_ends_with(2)


CHECKS = (
    two_cluster_jobs_at_once_and_one_is_requeued,
    a_job_on_one_node_is_requeued,
    the_signal_before_the_time_limit_stops_a_run_in_order,
    a_job_ends_with_the_status_of_its_run,
)


def main(folder):
    home = folder / "home"
    home.mkdir(parents=True)
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]
    programs = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(HOME=str(home), TMPDIR=str(home), PATH=programs)
    start_slurm(folder / "slurm")
    print(f"{output('sinfo', '--version')}, with its logs in {folder}", flush=True)
    for number, check in enumerate(CHECKS):
        check(folder / str(number))
        assert not list(home.glob(".headrace-keys-*"))
        print(f"passed: {check.__name__.replace('_', ' ')}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        main(Path(sys.argv[2]).absolute())
    else:
        logs = sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="headrace-slurm-")
        apart = "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"
        # The first process of the namespace must collect the daemons' ended children, as a shell does.
        shell = "bash", "-c", '"$@"; exit', "bash"
        os.execvp("unshare", [*apart, *shell, sys.executable, __file__, "--inside", logs])
