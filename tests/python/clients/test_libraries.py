"""Training libraries against one process on the whole batch. Only the ranks import them, which saves time."""

import copy
import os

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from support.clients import batches, client, loss, network, on_one_host, sgd, share, start, trained_alone

pytestmark = pytest.mark.slow


def loader(data):
    """Rows for a library to deal out, so that together the ranks see one of the batches in each step."""
    rows_per_rank = len(data[0][0]) // int(os.environ["WORLD_SIZE"])
    return DataLoader(TensorDataset(*map(torch.cat, zip(*data))), batch_size=rows_per_rank)


@on_one_host
@client("BROADCAST", "ALLREDUCE", "ALLGATHER", "REDUCESCATTER")
def test_deepspeed_zero(backend):
    import deepspeed
    from deepspeed.ops import __compatible_ops__
    from deepspeed.utils import safe_get_full_fp32_param

    # DeepSpeed would first compile an all-reduce of its own, which only inference uses.
    __compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend=backend)
    # It keeps its groups in globals, so all stages share one world.
    for stage in (1, 2, 3):
        model, data = network(), batches()
        expected = trained_alone(model, data)
        config = {
            "train_batch_size": 16,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "allgather_bucket_size": 200,
                "reduce_bucket_size": 200,
                "stage3_param_persistence_threshold": 0,
            },
        }
        engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
        for batch in data:
            engine.backward(loss(engine, share(batch)))
            engine.step()
        whole = safe_get_full_fp32_param if stage == 3 else torch.detach
        assert_close({name: whole(weights) for name, weights in model.named_parameters()}, expected)


def forget_accelerate_state():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@on_one_host
@client("ALLREDUCE", "ALLGATHER")
def test_accelerate(backend):
    from accelerate import Accelerator

    if backend:
        start(backend)
    accelerator = Accelerator(cpu=True)
    model, data = network(), batches()
    expected = trained_alone(model, data)
    wrapped, optimizer, shares = accelerator.prepare(model, sgd(model), loader(data))
    for whole, batch in zip(data, shares):
        optimizer.zero_grad()
        accelerator.backward(loss(wrapped, batch))
        optimizer.step()
        assert_close(accelerator.gather(batch[1]), whole[1])
    assert_close(model.state_dict(), expected)
    forget_accelerate_state()


@on_one_host
@client("ALLREDUCE", "ALLGATHER")
def test_hugging_face_trainer(backend, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    if backend:
        start(backend)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    tokens = torch.randint(32, (8, 6))  # Every step has all rows, so their order does not matter.
    labels = tokens.index_fill(1, torch.tensor(0), -100)
    reference = copy.deepcopy(model)
    optimizer = sgd(reference)
    for _ in range(3):
        optimizer.zero_grad()
        reference(tokens, labels=labels).loss.backward()
        optimizer.step()

    arguments = TrainingArguments(
        str(tmp_path),
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row_labels} for row, row_labels in zip(tokens, labels)]
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(sgd(model), None))
    trainer.train()
    assert_close(model.state_dict(), reference.state_dict())
    expected = reference(tokens, labels=labels)
    predicted = trainer.predict(rows)
    assert_close(torch.from_numpy(predicted.predictions), expected.logits)
    assert (tmp_path / "checkpoint-3" / "model.safetensors").exists()
    forget_accelerate_state()


@on_one_host
@client("ALLREDUCE", "BROADCAST")
def test_lightning(backend, tmp_path):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Regression(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model, batch)

        def validation_step(self, batch):
            self.log("loss", loss(self.model, batch), sync_dist=True)

        def configure_optimizers(self):
            return sgd(self.model)

    model, data = network(), batches(1)  # Lightning shuffles, so each epoch is one batch.
    expected = trained_alone(model, data * 3)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend=backend) if backend else "ddp",
        max_epochs=3,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(model), loader(data), loader(data))
    assert_close(model.state_dict(), expected)
    assert_close(trainer.callback_metrics["loss"], loss(model, data[0]))


@on_one_host
@client("ALLGATHER")
def test_torchmetrics_with_uneven_shares(backend):
    import torchmetrics

    rank, size = start(backend)
    scores, labels = torch.rand(31), torch.randint(2, (31,))
    for kind in (torchmetrics.AUROC, torchmetrics.F1Score):
        metric = kind(task="binary")
        metric.update(scores[rank::size], labels[rank::size])
        assert_close(metric.compute(), kind(task="binary")(scores, labels))
