import json
from pathlib import Path

import pytest

from data_assets.runtime import open_latents
from tests.runtime.runs import column, finish, torchrun, train
from tests.runtime.stores import numbered, write


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """What each of two real ranks saw, and the global batches that they should have shared."""
    store, out = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("out")
    older = open_latents(write(store, numbered([20]), splits=["val"]), "data").snapshot
    write(store, numbered([9, 12], split=lambda n: "train" if n < 16 else "val"))
    finish(torchrun(2, Path(__file__).with_name("on_two_ranks.py"), store, out, older))
    ranks = [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]
    return ranks, column(train(open_latents(store, "data"), 4, batch_size=4)[0])


def joined(first, second):
    return [one + other for one, other in zip(first, second, strict=True)]


def test_torchruns_ranks_share_each_global_batch(run):
    ranks, expected = run
    assert joined(*(rank["environment"] for rank in ranks)) == expected


def test_model_parallel_peers_get_equal_batches(run):
    ranks, expected = run
    assert [rank["peers"] for rank in ranks] == [expected, expected]
    assert all("not in group=" in rank["stranger"] for rank in ranks)


@pytest.mark.parametrize("way", ["loaders", "module"])
def test_a_default_trainer_does_not_shard_twice(run, way):
    ranks, expected = run
    assert joined(*(rank[way]["train"] for rank in ranks)) == expected
    assert joined(*(rank[way]["val"] for rank in ranks)) == [[0, 1, 2, 3], [4]]


def test_accelerate_is_refused_in_prepare_and_the_remedy_works(run):
    ranks, expected = run
    assert all("leave it out of accelerator.prepare()" in rank["prepared"] for rank in ranks)
    assert joined(*(rank["accelerate"] for rank in ranks)) == expected
