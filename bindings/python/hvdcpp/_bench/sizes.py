"""The sizes and optimizer settings of the models, which are the same in every framework."""

# Each denoiser's width and number of layers, and the vectors in a rank's batch.
DENOISERS = {"wide": (1536, 10), "deep": (48, 250)}
VECTORS = 16
SGD_RATE, MOMENTUM = 0.1, 0.9

# The transformer. A rank's batch is one text.
VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS = 4096, 128, 512, 8, 4
ADAMW_RATE, WEIGHT_DECAY = 1e-4, 0.01


def scaled(layers: int, scale: float) -> int:
    return max(1, round(layers * scale))
