"""Python runs this in the processes that the tests start. Collections are a tenth of importing torch."""

import gc

gc.set_threshold(100_000)
