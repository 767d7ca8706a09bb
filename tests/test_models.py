"""The whole modules of testdata/ are partitioned, and run beside the unpartitioned program."""

from pathlib import Path

import pytest

import shardpass

MODULES = sorted((Path(__file__).parent.parent / "testdata").glob("*.mlir"))


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_gives_the_unpartitioned_results(path):
    partitioned = shardpass.partition(path)
    assert partitioned.num_partitions > 1
    shardpass.verify(path, partitioned)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_the_search_adds_neither_traffic_nor_flops(path):
    plain, searched = (shardpass.partition(path, optimize=level).costs for level in (0, 1))
    assert searched.bytes <= plain.bytes
    assert searched.flops <= plain.flops
