"""What importing Horovod's Spark estimators raises."""


def left_out(module: str) -> ImportError:
    return ImportError(
        f"{module}: hvdcpp leaves out Horovod's Spark estimators and their stores. "
        "Write the training as a function, and pass it to hvdcpp.spark.run."
    )
