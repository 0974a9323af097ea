"""Horovod has its service for tf.data here."""

raise ImportError(
    f"{__name__}: hvdcpp leaves out Horovod's data service. Give each rank its part with "
    "dataset.shard(hvd.size(), hvd.rank()), or run tf.data.experimental.service yourself."
)
