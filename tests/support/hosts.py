"""Two hosts, "near" and "far": each has its own network and processes, joined by a veth pair.

All of it is made inside one throw-away namespace, so the machine's own network is never touched.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
TWO_HOSTS = """
set -e
ip link add near type veth peer name far
unshare --net --uts --pid --mount-proc --fork sh -ec '
    hostname far
    touch "$1/apart"
    until ip link set far up 2>/dev/null; do sleep 0.05; done
    ip address add 10.0.0.2/24 dev far
    GLOO_SOCKET_IFNAME=far "$0" -m "$2" 1 "$1"' "$0" "$1" "$2" &
until [ -e "$1/apart" ]; do sleep 0.05; done
ip link set far netns $!
ip address add 10.0.0.1/24 dev near
ip link set near up
ip link set lo up
hostname near
GLOO_SOCKET_IFNAME=near "$0" -m "$2" 0 "$1"
wait $!
"""


def run_on_two_hosts(module, folder):
    """Returns the output of `python -m module RANK folder`, with rank 0 near and rank 1 far."""
    probe = [*ISOLATED, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("may not create network namespaces here")
    done = subprocess.run(
        [*ISOLATED, "sh", "-c", TWO_HOSTS, sys.executable, folder, module],
        env={**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}", "MASTER_ADDR": "10.0.0.1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
