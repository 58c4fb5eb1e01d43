"""The launcher's decisions that need no process."""

import dataclasses
import io
import sys

import pytest
import torch

from isotrain import PluginError, RunFailed, UserError
from isotrain.compose.compose import compose
from isotrain.launch import failures, handshake, hangs, nodes
from isotrain.launch.hangs import Heartbeat
from isotrain.launch.progress import Display
from isotrain.launch.secrets import redact
from isotrain.runtime.job import Agreement, Job
from isotrain.support import machine


def test_cpu_quotas_of_both_cgroup_versions(tmp_path):
    files = {
        "cpu.max": "max 100000",
        "pod/cpu.max": "250000 100000",
        "pod/box/cpu.max": "400000 100000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/old/cpu.cfs_quota_us": "50000",
        "cpu/old/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(machine.cpu_quotas(tmp_path, "0::/pod/box")) == [4, 2.5]
    assert list(machine.cpu_quotas(tmp_path, "3:cpu,cpuacct:/old\n2:memory:/pod")) == [0.5]


@pytest.mark.parametrize(
    ("overrides", "neighbours", "threads"),
    [([], 1, 4), ([], 2, 2), ([], 9, 1), (["cluster.threads=7"], 2, 7)],
)
def test_ranks_share_the_cores(monkeypatch, overrides, neighbours, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: 13)
    config = compose(["cluster.devices=3", *overrides])
    assert [info.threads for info in nodes.Node().rank_infos(config, neighbours)] == [threads] * 3


def wrapped(error):
    wrapper = PluginError("Plugin x failed in after_step.")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    ("error", "memory", "final", "echo"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), True, True, False),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True, True, False),
        (wrapped(MemoryError()), True, True, False),
        (wrapped(RuntimeError("Connection closed by peer [10.0.0.2]:1")), False, False, True),
        (wrapped(ConnectionResetError("Connection reset by peer")), False, False, False),
        (RunFailed("The loss is not finite."), False, True, False),
        (ValueError("out of memory"), False, False, False),
    ],
)
def test_errors_are_told_apart(error, memory, final, echo):
    failure = failures.rank_raised(error, "Rank 0 (step 1)", "log")
    assert ("train.micro_batch" in failure.message, failure.final, failure.echo) == (
        memory,
        final,
        echo,
    )


def test_an_error_of_the_compiler_names_the_way_around_it():
    def broken(graph, inputs):
        raise ValueError("No kernel.")

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))
    compiler, other = (
        failures.rank_raised(error, "Rank 0", "log") for error in (caught.value, KeyError())
    )
    assert "train.compile=false" in compiler.message and "train.compile" not in other.message


def test_the_culprit_of_a_hang():
    def guilty(*states):
        heartbeats = [Heartbeat(rank, "", **state) for rank, state in enumerate(states)]
        return [heartbeat.rank for heartbeat in hangs.culprits(heartbeats)]

    ahead, behind = {"phase": "step 3", "silent": 9}, {"phase": "step 2", "silent": 10}
    assert guilty(ahead, behind, ahead) == [1]
    assert guilty(behind, ahead | {"frozen": True}) == [1]
    assert guilty(behind | {"waiting": True}, ahead, ahead) == [1, 2]
    assert guilty(ahead | {"waiting": True}, behind | {"waiting": True}) == [1]


def test_where_collectives_do_not_block_the_culprit_is_the_one_that_others_are_ahead_of():
    # Rank 1 waits for rank 3 in their tensor group, and so holds up rank 0 in the data group.
    counts = [{"data": 8, "t0": 5}, {"data": 7, "t1": 6}, {"t0": 5}, {"t1": 5}]
    heartbeats = [Heartbeat(n, "", "step 3", 9, collectives=counts[n]) for n in range(4)]
    assert [heartbeat.rank for heartbeat in hangs.culprits(heartbeats)] == [3]


def test_a_main_thread_that_waits_for_the_writer_is_judged_by_the_writer():
    def dump(*files):
        thread = 'Thread 0x1 (most recent call first):\n  File "{}", line 1 in f\n'
        return "\n".join(map(thread.format, files))

    idle, peers = "/lib/threading.py", "/lib/torch/distributed/distributed_c10d.py"
    assert hangs.innermost_frame(dump("/writer.py", idle, idle)) == (
        "/writer.py, line 1, in f",
        False,
    )
    assert hangs.innermost_frame(dump(peers, idle))[1]
    assert not hangs.innermost_frame(dump(peers, "/plugin.py"))[1]


def test_hosts_take_host_0s_settled_values_and_keep_their_own():
    def job(*overrides, steps, done):
        agreement = Agreement(steps, 2, ("a",), {}, None, checkpoint=f"step-{done}")
        return Job(compose(list(overrides)), None, None, None, agreement, {}, done, ())

    first = job("schedule.decay_steps=40", "train.precision=bf16", "run.dir=a", steps=9, done=4)
    second = job("cluster.threads=3", "run.dir=b", f"data.train={__file__}", steps=8, done=0)
    taken = handshake.accept(second, handshake.terms(first))
    assert (taken.agreement, taken.done_steps) == (first.agreement, 4)
    expected = dataclasses.replace(
        second.config, schedule=first.config.schedule, train=first.config.train
    )
    assert taken.config == expected


def test_hosts_compare_a_plugins_file_by_content(tmp_path):
    def introduction(name, text):
        (tmp_path / name).write_text(f"import isotrain\n@isotrain.hookimpl\ndef close(): {text}")
        return handshake.introduction(compose([f"plugins.mine.file={tmp_path / name}"]))

    leader, same, other = map(introduction, ("a.py", "b.py", "c.py"), ("pass", "pass", "print()"))
    handshake.compare_configs(leader, same, "host 1")
    with pytest.raises(UserError, match=r"differ:\n  plugins\.mine\.file"):
        handshake.compare_configs(leader, other, "host 1")
    with pytest.raises(UserError, match="runs Isotrain 9"):
        handshake.compare_configs(leader, same | {"version": "9"}, "")


def test_what_counts_as_a_secret(monkeypatch):
    variables = {
        "AWS_SECRET_ACCESS_KEY": "first-secret",
        "SOME_URI": "https://me:second-secret@example.org",
        "PRIVATE_KEY": "third-secret\nfourth-secret",
        "TOKENIZERS_PARALLELISM": "not-hidden",
        "HF_TOKEN_PATH": __file__,
        "EOS_TOKEN": "<|endoftext|>",
        "SHORT_TOKEN": "step",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redact("first-secret second-secret fourth-secret") == "[secret] [secret] [secret]"
    harmless = f"not-hidden {__file__} <|endoftext|> step"
    assert redact(harmless) == harmless


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_loss_speed_time_left_and_evaluations(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("COLUMNS", "100")
    display = Display()
    display.begin(9, 7210)
    display.step(
        {"step": 10, "loss": 2.5, "input_tokens": 600, "step_seconds": 0.5, "eval_loss": 3.0}
    )
    display.note("a [note]")
    display.end()
    for text in (
        "10/7210",
        "loss 2.5000  1,200 tokens/s  1:00:00 left",
        "eval_loss 3.0000",
        "[note]",
    ):
        assert text in stream.getvalue()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.hosts=2 cluster.address=node1", "not HOST:PORT"),
        ("cluster.hosts=2 cluster.address=node1:70000", "not HOST:PORT"),
        ("cluster.hosts=2 cluster.host_rank=2 cluster.address=a:1", "count from 0"),
        ("cluster.address=a:1", "cluster.hosts is 1"),
        ("cluster.hosts=2", "needs cluster.address"),
        ("cluster=ssh", "needs its hosts once"),
        ("cluster=ssh cluster.nodes=[-oProxyCommand]", "not a host name"),
        ("cluster=ssh cluster.nodes=['a;b']", "not a host name"),
        ("cluster=ssh cluster.nodes=[a] cluster.hosts=2", "only 1 are listed"),
        ("cluster=ssh cluster.nodes=[a] cluster.env=['A=b']", "only names"),
        ("cluster=ssh cluster.nodes=[a] cluster.ssh_config=missing", "not a file"),
        ("cluster=ssh cluster.hostfile=missing", "Cannot read cluster.hostfile"),
        ("cluster=slurm cluster.minutes=1 cluster.notice=60", "leaves no time"),
        ("cluster=slurm cluster.gpus=h100", "TYPE:COUNT"),
        ("cluster=slurm cluster.gpus=h100:1 cluster.devices=2", "too few"),
        ("cluster=slurm cluster.gpus=1 cluster.devices=2", "too few"),
        ("cluster=slurm cluster.sbatch.nodes=2", "Use cluster.hosts"),
        ("cluster=slurm cluster.sbatch.wrap=ls", "cluster.sbatch.wrap"),
        ("cluster=slurm cluster.partition=a\nb", "one line of text"),
        ("cluster=slurm cluster.sbatch.comment=a\nb", "one line of text"),
    ],
)
def test_a_bad_cluster_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        nodes.node_of(compose(overrides.split(" ")))


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("\ufeff# all\r\na slots=4\r\n\r\nme@b  slots=4 # spare\r\n", [], (2, 4)),
        ("a slots=4\nb slots=4", ["cluster.hosts=1", "cluster.devices=1"], (1, 1)),
        ("a\nb\nc", ["cluster.devices=2"], (3, 2)),
        ("a slots=4\nb slots=2", [], "Set cluster.devices=2"),
        ("a slots=4\nb slots=2", ["cluster.devices=3"], "gives b slots=2"),
        ("a slots=4\nb slots=two", [], "line 2: expected"),
        ("a slots=4\na slots=4", [], "listed twice"),
        ("# none", [], "lists no host"),
    ],
)
def test_a_hostfile_sizes_the_cluster(tmp_path, text, overrides, expected):
    (tmp_path / "hosts").write_bytes(text.encode())
    arguments = ["cluster=ssh", f"cluster.hostfile={tmp_path}/hosts", *overrides]
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            compose(arguments)
    else:
        cluster = compose(arguments).cluster
        assert (cluster.hosts, cluster.devices) == expected
