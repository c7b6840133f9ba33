"""The counted costs of the benchmark's simulated jobs, with one layer. A change that lowers one rewrites it here."""

import dataclasses
import json

import pytest
from cluster import ROOT, python


@dataclasses.dataclass
class Most:
    launches: int  # on the oldest release, which takes the most
    gigabytes: float


COSTS = {"fsdp": Most(154, 14.5), "hsdp": Most(176, 20.9), "fsdp-tp": Most(207, 6.1)}


@pytest.mark.parametrize("layout", COSTS)
def test_no_pass_adds_launches_syncs_or_bytes(layout):
    said = python(ROOT / "benchmarks/simulated.py", "onerank", layout, "--layers", 1)
    found, most = json.loads(said.stdout.splitlines()[-1]), COSTS[layout]
    assert found["syncs"] == 0
    assert 0.8 * most.launches <= found["launches"] <= most.launches
    assert 0.98 * most.gigabytes <= found["moved_bytes"] / 1e9 <= most.gigabytes, found["moved_by_op"]
