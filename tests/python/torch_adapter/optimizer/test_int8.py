"""Compression.int8: exact on one host, and rounded with error feedback between hosts."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import hvdcpp.numpy
import hvdcpp.torch as hvd
from support.job import on_ranks
from support.setups import SETUPS
from support.tensors import FLOATS, digest, mine, noises, reduced, samples

INT8 = hvd.Compression.int8
KEY = "hvdcpp_residuals"
DIGITS = Path(__file__).parents[4] / "examples" / "cpp" / "digits.csv"
# Ranks 0 and 1 share a host, so ranks 0 and 2 round.
LEADERS = [0, 2]

on_hosts = pytest.mark.parametrize("job", SETUPS[-1:], ids=str, indirect=True)


def assert_same_on_all_ranks(*tensors):
    assert len(set(hvd.allgather_object(digest(tensors)))) == 1


class Trainer:
    """Its gradients are given, and depend on no weight."""

    def __init__(self, sizes=(5000, 300), compression=INT8, **options):
        self.weights = [nn.Parameter(torch.zeros(size)) for size in sizes]
        plain = torch.optim.SGD(self.weights, lr=1, momentum=options.pop("momentum", 0))
        self.optimizer = hvd.DistributedOptimizer(plain, compression=compression, **options)

    def gradients(self, seed):
        return [mine(noises(weight.shape, seed=seed)) for weight in self.weights]

    def backward(self, gradients):
        self.optimizer.zero_grad()
        sum((weight * gradient).sum() for weight, gradient in zip(self.weights, gradients)).backward()
        return digest(weight.grad for weight in self.weights)

    def train(self, seeds):
        """The digests of the reduced gradients."""
        digests = []
        for seed in seeds:
            digests.append(self.backward(self.gradients(seed)))
            self.optimizer.step()
        return digests

    def residuals(self):
        return self.optimizer.state_dict().get(KEY, {}).get("by_position", {})


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.every_backend
@on_ranks
def test_it_is_exact_within_a_host():
    pair = hvd.add_process_set([0, 1]) if hvd.size() > 2 else hvd.global_process_set
    if pair.included():
        exact = Trainer(compression=hvd.Compression.none, process_set=pair)
        trainer = Trainer(process_set=pair)
        assert trainer.train(range(3)) == exact.train(range(3))
        assert KEY not in trainer.optimizer.state_dict()
        tensor = trainer.gradients(0)[0]
        assert hvd.allreduce(tensor, compression=INT8, process_set=pair).equal(
            hvd.allreduce(tensor, process_set=pair)
        )


@on_ranks
def test_what_it_cannot_do_is_refused_by_name():
    tensor = torch.ones(4)
    for op in (hvd.Adasum, hvd.Min, hvd.Max, hvd.Product):
        with pytest.raises(ValueError, match="int8 compression works with Average and Sum"):
            Trainer(op=op)
    with pytest.raises(ValueError, match="int8 compression works with Average and Sum"):
        hvd.allreduce(tensor, op=hvd.Max, compression=INT8)
    for call in (
        lambda: hvd.reducescatter(tensor, compression=INT8),
        lambda: hvd.reduce(tensor, 0, compression=INT8),
    ):
        with pytest.raises(
            ValueError, match=r"Compression\.int8 works only as the compression= of allreduce"
        ):
            call()
    with torch._subclasses.FakeTensorMode():
        on_gpu = torch.optim.SGD([torch.empty(4, device="cuda")], lr=1)
    with pytest.raises(ValueError, match="int8 compression is for CPU tensors, and NCCL cannot use it"):
        hvd.DistributedOptimizer(on_gpu, compression=INT8)
    with pytest.raises(hvd.HorovodInternalError, match="ranks disagree on the compression"):
        hvd.allreduce(tensor, compression=INT8 if hvd.rank() == 0 else hvd.Compression.none)


@on_hosts
@on_ranks
def test_an_allreduce_rounds_each_block_by_its_own_scale():
    for dtype in FLOATS:
        for count in (2, 257, 300_001):
            # Every other block is 64 times as large.
            scales = 64.0 ** (torch.arange(count) // 256 % 2)
            inputs = [(noise.clamp(-1, 1) * scales).to(dtype) for noise in noises([count])]
            result = hvd.allreduce(mine(inputs), compression=INT8, prescale_factor=0.5, postscale_factor=2)
            error = (result.double() - sum(each.double() for each in inputs) / 3).abs() / scales
            assert result.dtype == dtype
            assert error.max() <= 2 / 254 + 2 * torch.finfo(dtype).eps
            assert count == 2 or error.max() > 1e-3
            assert_same_on_all_ranks(result)


@on_hosts
@on_ranks
def test_every_way_to_an_allreduce_gives_the_same_bits():
    tensor, whole = mine(noises([70, 70])), samples([999], torch.int64)
    alone = hvd.allreduce(tensor, op=hvd.Sum, compression=INT8)
    group = [mine(noises([3000], seed=1)), tensor, mine(whole), 0.1]
    results = hvd.grouped_allreduce(group, op=hvd.Sum, compression=INT8)
    assert results[1].equal(alone)
    assert results[2].equal(reduced(whole, hvd.Sum))
    assert results[3] == hvd.allreduce(0.1, op=hvd.Sum)
    assert hvd.allreduce(tensor, op=hvd.Sum, compression=INT8, out=torch.empty(70, 70)).equal(alone)
    array = hvdcpp.numpy.allreduce(tensor.numpy(), op=hvd.Sum, compression=hvdcpp.numpy.Compression.int8)
    assert torch.from_numpy(array).equal(alone)
    result, pull_back = torch.func.vjp(lambda t: hvd.allreduce(t, op=hvd.Sum, compression=INT8), tensor)
    assert result.equal(alone)
    assert pull_back(tensor)[0].equal(hvd.allreduce(tensor, op=hvd.Sum))


@on_hosts
@on_ranks
def test_a_host_sends_a_quarter_of_the_bytes_and_no_zero_block():
    def share_sent(gradient):
        counter = Path("/sys/class/net/eth0/statistics/tx_bytes")
        before = int(counter.read_text())
        hvd.barrier()
        trainer.backward([gradient])
        hvd.barrier()
        return (int(counter.read_text()) - before) / gradient.nbytes

    trainer = Trainer([1 << 21])
    (gradient,) = trainer.gradients(0)
    assert 0.25 < share_sent(gradient) < 0.29
    gradient[1 << 14 :] = 0
    assert share_sent(gradient) < 0.03
    assert not trainer.weights[0].grad[1 << 14 :].any()


@on_hosts
@on_ranks
def test_error_feedback_delivers_what_is_too_small_for_one_step():
    trainer, steps = Trainer([4096]), 100
    gradient = torch.full([4096], 0.001)
    gradient[::256] = 1
    assert not hvd.allreduce(gradient, compression=INT8)[1:256].any()
    for _ in range(steps):
        trainer.backward([gradient])
        trainer.optimizer.step()
    owed = hvd.allreduce(trainer.residuals().get(hvd.rank(), {0: torch.zeros(4096)})[0], op=hvd.Sum)
    assert 0 < owed.abs().max() < 2 / 254
    torch.testing.assert_close(owed - trainer.weights[0].detach(), steps * gradient, atol=1e-5, rtol=1e-5)
    assert list(trainer.residuals()) == [hvd.rank()] * (hvd.rank() in LEADERS)


@on_hosts
@pytest.mark.parametrize("environment", [{"HOROVOD_FUSION_THRESHOLD": "2000"}], ids=["small-buckets"])
@on_ranks
def test_an_overflow_reaches_all_ranks_and_leaves_no_trace():
    trainer, fresh = Trainer(), Trainer().train([1, 2])
    for culprit in range(hvd.size()):
        for bad in (torch.inf, torch.nan):
            gradients = [50 * gradient for gradient in trainer.gradients(0)]
            if hvd.rank() == culprit:
                gradients[0][2048 * culprit] = bad
            trainer.backward(gradients)
            assert trainer.weights[0].grad[2048 * culprit].isnan()
            assert trainer.weights[1].grad.isfinite().all()
            assert trainer.train([1, 2]) == fresh


@on_hosts
@on_ranks
def test_a_finite_spike_does_not_drown_the_next_gradient():
    trainer = Trainer()
    trainer.backward([1e8 * gradient for gradient in trainer.gradients(0)])
    assert trainer.train([1]) == Trainer().train([1])


@on_hosts
@on_ranks
def test_a_grad_scaler_skips_on_all_ranks_and_changes_its_scale():
    def train(compression):
        trainer = Trainer(compression=compression)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        scales = []
        for step in range(12):
            factor = 1e35 if (step, hvd.rank()) == (4, 1) else 1.0
            trainer.backward([scaler.scale(factor * gradient) for gradient in trainer.gradients(step)])
            scaler.step(trainer.optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, trainer.weights[0].detach()

    (scales, weights), (exact_scales, exact_weights) = train(INT8), train(hvd.Compression.none)
    assert scales == exact_scales
    assert scales[4] < scales[3] < scales[-1]
    assert (weights - exact_weights).norm() < 0.01 * exact_weights.norm()
    assert_same_on_all_ranks(weights)


@on_hosts
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@on_ranks
def test_a_checkpoint_with_all_residuals_resumes_bit_for_bit(shard):
    def resumed(state, on_all=True):
        trainer = Trainer(shard=shard, momentum=0.5)
        if on_all or hvd.rank() == 1:
            trainer.optimizer.load_state_dict(through_a_file(state))
        if not on_all:
            hvd.broadcast_optimizer_state(trainer.optimizer, root_rank=1)
        return trainer.train([4, 5])

    first = Trainer(shard=shard, momentum=0.5)
    first.train(range(4))
    merged = hvd.merge_state_dict_shares(hvd.allgather_object(first.optimizer.state_dict_share()))
    first.optimizer.consolidate_state_dict(to=1)
    on_one = first.optimizer.state_dict() if hvd.rank() == 1 else None
    first.optimizer.consolidate_state_dict()
    on_all = first.optimizer.state_dict()
    expected = first.train([4, 5])
    assert list(on_all[KEY]["by_position"]) == LEADERS
    assert resumed(merged) == resumed(on_all) == resumed(on_one, on_all=False) == expected
    # As from a run without int8, or from an older hvdcpp.
    older = {name: entry for name, entry in on_all.items() if name != KEY}
    assert resumed(older) == Trainer().train([4, 5]) != expected


@on_hosts
@on_ranks
def test_a_checkpoint_of_one_rank_or_of_another_size_counts_each_residual_once():
    first, second = Trainer(), Trainer()
    first.train(range(2))
    second.train([9])
    second.optimizer.load_state_dict(hvd.broadcast_object(first.optimizer.state_dict()))
    assert list(second.residuals()) == [0]

    first.optimizer.consolidate_state_dict()
    state, saved = first.optimizer.state_dict(), first.residuals()
    pair = hvd.add_process_set([1, 2])
    smaller = Trainer(process_set=pair)
    smaller.optimizer.load_state_dict(state)
    assert list(smaller.residuals()) == [0] * pair.included()
    if hvd.rank() == 1:
        assert smaller.residuals()[0][0].equal(saved[0][0] + saved[2][0])
    torch.optim.SGD(first.weights, lr=1).load_state_dict(state)

    with pytest.raises(ValueError, match="version 2 of the format"):
        second.optimizer.load_state_dict({**state, KEY: {**state[KEY], "version": 2}})
    with pytest.raises(ValueError, match="are damaged"):
        second.optimizer.load_state_dict({**state, KEY: {"version": 1}})
    with pytest.raises(ValueError, match="residual of parameter 1 in this state does not fit"):
        Trainer([5000, 7]).optimizer.load_state_dict(state)


@on_hosts
@on_ranks
def test_an_elastic_state_holds_only_the_own_residuals_after_a_consolidation():
    trainer = Trainer()
    trainer.train([0])
    trainer.optimizer.consolidate_state_dict()
    state = hvd.elastic.TorchState(optimizer=trainer.optimizer)
    assert list(trainer.residuals()) == LEADERS
    expected = trainer.train([1])
    state.restore()
    assert list(trainer.residuals()) == [hvd.rank()] * (hvd.rank() in LEADERS)
    assert trainer.train([1]) == expected


@on_hosts
@on_ranks
def test_residuals_outlast_a_new_group_and_a_rank_that_has_joined():
    trainer, expected = Trainer(), Trainer().train(range(3))
    trainer.train([0])
    trainer.optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(9))]})
    assert trainer.train([1, 2]) == expected[1:]
    if hvd.rank() != 0:
        trainer.train([3])
        exact = sum(noises([5000], seed=3)[1:]) / 3
        assert (trainer.weights[0].grad - exact).norm() < 0.03 * exact.norm()
    hvd.join()


@on_hosts
@on_ranks
def test_the_final_loss_on_the_digits_is_within_two_percent():
    table = torch.tensor([list(map(float, line.split(","))) for line in DIGITS.read_text().split()])
    images, labels, steps = table[:, :64] / 16, table[:, 64].long(), 200

    def final_loss(make_optimizer, compression):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
        optimizer = hvd.DistributedOptimizer(make_optimizer(model.parameters()), compression=compression)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for rows in torch.randint(len(labels), (steps, hvd.size(), 24))[:, hvd.rank()]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        return nn.functional.cross_entropy(model(images), labels).item(), digest(model.parameters())

    for make in (lambda p: torch.optim.AdamW(p, 0.01), lambda p: torch.optim.SGD(p, 0.2, momentum=0.9)):
        exact, exact_weights = final_loss(make, hvd.Compression.none)
        rounded, weights = final_loss(make, INT8)
        print(f"uncompressed {exact:.5f}, int8 {rounded:.5f}")
        assert exact < 0.2
        assert weights != exact_weights
        assert abs(rounded - exact) < 0.02 * exact
