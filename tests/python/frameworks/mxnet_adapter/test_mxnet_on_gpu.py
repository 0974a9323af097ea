"""tools/test-gpu runs this on a GPU. Elsewhere it runs on the CPU."""

import numpy as np
import pytest

from frameworks.mxnet_adapter.test_training import SGD, make_net, train, train_alone
from support.devices import KIND
from support.job import on_ranks

pytestmark = pytest.mark.oldest


@on_ranks
def test_results_stay_on_the_device_and_training_matches_one_process():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    with mx.gpu() if KIND == "cuda" else mx.cpu() as context:
        gathered = hvd.allgather(mx.nd.array([hvd.rank()]))
        assert (gathered.context, gathered.asnumpy().tolist()) == (context, [0, 1])
        net = make_net(hvd.rank())
        hvd.broadcast_parameters(net.collect_params())
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SGD)
        np.testing.assert_allclose(train(net, trainer, hvd.rank()), train_alone(), atol=1e-5)
