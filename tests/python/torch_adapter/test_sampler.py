import pytest
from torch.utils import data

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.tensors import last_rank


@on_ranks
def test_it_gives_what_torchs_sampler_gives_for_this_rank():
    for options in [{}, {"shuffle": False}, {"seed": 5, "drop_last": True}]:
        sampler = hvd.DistributedSampler(range(11), **options)
        torchs = data.DistributedSampler(range(11), hvd.size(), hvd.rank(), **options)
        assert isinstance(sampler, data.DistributedSampler)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            torchs.set_epoch(epoch)
            assert (len(sampler), list(sampler)) == (len(torchs), list(torchs))
    assert list(hvd.DistributedSampler(range(8), 4, 3, shuffle=False)) == [3, 7]


@on_ranks
def test_the_members_of_a_process_set_divide_the_samples():
    others = hvd.add_process_set(range(1, hvd.size()))
    if others.included():
        sampler = hvd.DistributedSampler(range(6), shuffle=False, process_set=others)
        assert list(sampler) == list(range(hvd.rank() - 1, 6, last_rank()))
    else:
        with pytest.raises(ValueError, match="rank 0 is not part of"):
            hvd.DistributedSampler(range(6), process_set=others)
    with pytest.raises(ValueError, match="not registered"):
        hvd.DistributedSampler(range(6), process_set=hvd.ProcessSet([0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([iter([1])], "with a length"), ([[1], True], "by name"), ([[1]], r"use hvd\.init")],
)
def test_misuse_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedSampler(*arguments)
