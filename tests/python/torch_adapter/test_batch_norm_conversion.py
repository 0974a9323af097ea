"""`convert_sync_batchnorm`, and the warning about torch's own SyncBatchNorm."""

import copy
import warnings

import cloudpickle
import pytest
import torch
from torch import nn
from torch.jit._recursive import create_script_module, infer_methods_to_compile
from torch.nn import functional

import hvdcpp.torch as hvd
from support.job import on_ranks

CHANNELS = 3
convert = hvd.SyncBatchNorm.convert_sync_batchnorm


class CallsItsBase(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


class CallsTheFunction(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.activation = nn.PReLU()

    def forward(self, inputs):
        statistics = self.running_mean, self.running_var
        return self.activation(
            functional.batch_norm(inputs, *statistics, self.weight, self.bias, self.training)
        )


class CallsTheOperator(nn.BatchNorm1d):
    def forward(self, inputs):
        statistics = self.running_mean, self.running_var
        return -torch.batch_norm(inputs, self.weight, self.bias, *statistics, self.training, 0.5, 0.1, False)


class DerivesFromTorchs(nn.SyncBatchNorm):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class ComputesItsOwnMean(nn.BatchNorm1d):
    def forward(self, inputs):
        return inputs - inputs.mean(dim=0)


LAYERS = [
    nn.BatchNorm1d,
    nn.SyncBatchNorm,
    CallsItsBase,
    CallsTheFunction,
    CallsTheOperator,
    DerivesFromTorchs,
]


def assert_acts_on_the_joined_batch(converted, plain):
    joined, incoming = torch.randn(2, 4 * hvd.size(), CHANNELS)
    rows = slice(4 * hvd.rank(), 4 * hvd.rank() + 4)
    for is_training in (True, False):
        whole, own = joined.clone().requires_grad_(), joined[rows].clone().requires_grad_()
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            actual = converted.train(is_training)(own)
            warnings.simplefilter("ignore")
            expected = plain.train(is_training)(whole)
        actual.backward(incoming[rows])
        expected.backward(incoming)
        torch.testing.assert_close((actual, own.grad), (expected[rows], whole.grad[rows]))
        torch.testing.assert_close(list(converted.buffers()), list(plain.buffers()))


@on_ranks
def test_each_kind_of_layer_keeps_its_work_and_so_do_its_copies():
    for kind in LAYERS:
        layer = convert(kind(CHANNELS))
        for converted in (copy.deepcopy(layer), cloudpickle.loads(cloudpickle.dumps(layer)), convert(layer)):
            assert isinstance(converted, hvd.SyncBatchNorm)
            assert_acts_on_the_joined_batch(converted, kind(CHANNELS))


@on_ranks
def test_a_lazy_layer_is_synchronised_from_its_first_call_on():
    layer = convert(nn.LazyBatchNorm1d())
    assert_acts_on_the_joined_batch(layer, nn.BatchNorm1d(CHANNELS))
    assert type(layer) is hvd.SyncBatchNorm


@on_ranks
def test_conversion_takes_a_process_set():
    alone = [hvd.add_process_set([rank]) for rank in range(hvd.size())][hvd.rank()]
    inputs = torch.randn(4, CHANNELS) * (hvd.rank() + 1)
    for kind in (nn.BatchNorm1d, CallsTheFunction):
        torch.testing.assert_close(convert(kind(CHANNELS), alone)(inputs), kind(CHANNELS)(inputs))


def test_layers_keep_their_identity_parameters_hooks_and_mode():
    shared, calls = nn.BatchNorm2d(CHANNELS), []
    model = nn.Sequential(shared, nn.Sequential(shared, nn.InstanceNorm2d(CHANNELS))).eval()
    shared.weight.requires_grad_(False)
    handle = shared.register_forward_hook(lambda *_: calls.append("hook"))
    before = model.state_dict(keep_vars=True)

    assert convert(model) is model

    assert model[0] is model[1][0] is shared
    assert [type(layer) for layer in model[1]] == [hvd.SyncBatchNorm, nn.InstanceNorm2d]
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert (shared.training, shared.weight.requires_grad) == (False, False)
    for _ in range(2):
        model(torch.ones(1, CHANNELS, 2, 2))
        handle.remove()
    assert calls == ["hook", "hook"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_converted_is_refused_before_anything_changes():
    patched = nn.BatchNorm1d(CHANNELS)
    patched.forward = patched.forward
    # Newer versions of torch have no `torch.jit.script`, but still have its modules.
    scripted = create_script_module(nn.BatchNorm1d(CHANNELS), infer_methods_to_compile)
    for layer, reason in [(patched, "replaced"), (scripted, "TorchScript")]:
        model = nn.Sequential(nn.BatchNorm1d(CHANNELS), layer)
        with pytest.raises(ValueError, match=f"'1'.*{reason}"):
            convert(model)
        assert type(model[0]) is nn.BatchNorm1d
    with pytest.raises(ValueError, match="Module, not list"):
        convert([patched])


@on_ranks
def test_a_subclass_that_computes_its_own_statistics_is_named():
    with pytest.warns(RuntimeWarning, match="ComputesItsOwnMean.*only this rank's batch"):
        convert(ComputesItsOwnMean(CHANNELS))(torch.ones(2, CHANNELS))


@pytest.mark.parametrize("kind", [nn.SyncBatchNorm, DerivesFromTorchs])
@on_ranks
def test_torchs_layer_gets_one_warning_when_it_trains(kind):
    layer, inputs = kind(CHANNELS), torch.randn(4, CHANNELS)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        layer.eval()(inputs)
        assert not seen
        for _ in range(2):
            layer.train()(inputs)
    (warning,) = seen
    assert "hvd.SyncBatchNorm.convert_sync_batchnorm" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_torchs_layer_is_left_alone_outside_a_job():
    inputs = torch.randn(4, CHANNELS)
    torch.testing.assert_close(nn.SyncBatchNorm(CHANNELS)(inputs), nn.BatchNorm1d(CHANNELS)(inputs))


@pytest.mark.slow
@on_ranks
def test_compiled_layers_are_synchronised_or_warned_of():
    with pytest.warns(RuntimeWarning, match=r"hvd\.SyncBatchNorm"):
        torch.compile(nn.Sequential(nn.SyncBatchNorm(CHANNELS)), backend="eager", fullgraph=True)(
            torch.randn(4, CHANNELS)
        )
    for kind in (nn.BatchNorm1d, CallsTheFunction):
        model = convert(nn.Sequential(kind(CHANNELS)))
        assert_acts_on_the_joined_batch(torch.compile(model, backend="eager"), kind(CHANNELS))
        inputs = torch.randn(2, CHANNELS)
        whole = torch.compile(lambda x, model=model: model(x), backend="eager", fullgraph=True)
        torch.testing.assert_close(whole(inputs), model(inputs))


def test_the_pickle_of_a_layer_for_all_ranks_names_no_process_set():
    for layer in (hvd.SyncBatchNorm(CHANNELS), convert(nn.BatchNorm1d(CHANNELS))):
        assert layer.process_set is hvd.global_process_set
        assert b"process_set" not in cloudpickle.dumps(layer)
