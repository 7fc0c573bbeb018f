"""`torchrun` on two hosts: network namespaces, which each have a folder of their own under one path."""

import contextlib
import os
import subprocess
import sys

import pytest

from lightning_lora.gradients import read_gradients
from tests.helpers import runs

pytestmark = pytest.mark.soak

_HOSTS = """
mount -t tmpfs none /run
ip link add link0 type veth peer name link1
for host in 0 1; do
  ip netns add host$host
  ip link set link$host netns host$host
  ip -n host$host address add 10.0.0.$((host + 1))/24 dev link$host
  ip -n host$host link set link$host up
  ip -n host$host link set lo up
  GLOO_SOCKET_IFNAME=link$host ip netns exec host$host bash -c 'mount --bind $0 work && cd work && "$@"' host_$host \
    "$0" -m torch.distributed.run --nnodes 2 --node-rank $host --master-addr 10.0.0.1 -m lightning_lora "$@" &
done
wait -n && wait -n
"""


@pytest.mark.parametrize("name", ["Influence", "Active learning", "Federated rounds", "Distillation"])
def test_results_gather_on_the_first_host(tmp_path, name):
    if subprocess.run("unshare -rnm ip link add link0 type veth", shell=True, check=False).returncode:
        pytest.skip("This machine allows no network namespaces.")
    alone, first, second, _ = (runs.prepare(tmp_path / name) for name in ("alone", "host_0", "host_1", "work"))
    with contextlib.chdir(alone):
        runs.command(*runs.fit_arguments(name))
    arguments = runs.fit_arguments(name, "--config=ddp", "--trainer.num_nodes=2", "--trainer.devices=1", processes=2)
    environment = os.environ | {"LIGHTNING_LORA_CACHE": "cache", "OMP_NUM_THREADS": "1"}
    command = ["unshare", "-rnm", "bash", "-ec", _HOSTS, sys.executable, *arguments]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    runs.assert_same_results(first / runs.FIRST_RUN, alone / runs.FIRST_RUN)
    assert not list(second.glob("lightning_logs/*/adapter"))
    if name == "Influence":  # Each host has kept its own rows' gradients, and one that is asked alone adds the others'.
        assert 0 < sum(map(len, read_gradients(first / runs.FIRST_RUN))) < 13
        with contextlib.chdir(first):
            runs.command("ask", runs.FIRST_RUN, "--prompt=k?", "--trainer.num_nodes=1")
        assert sum(map(len, read_gradients(first / runs.FIRST_RUN))) == 13
