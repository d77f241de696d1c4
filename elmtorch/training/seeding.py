"""Independent random streams, derived from a recipe's ``random_state``."""

from enum import IntEnum

import numpy as np
import torch


class RandomStream(IntEnum):
    """The consumers of random numbers. Changing a value changes the model that a seed gives."""

    WEIGHTS = 0
    SWARM = 1
    ENSEMBLE_MEMBER = 2
    FEATURE_SELECTION = 3
    TREES = 4
    IMPORTANCE_LAYERS = 5
    SYNTHETIC_ROWS = 6


def derive_seed(seed: int, stream: RandomStream, *indices: int) -> int:
    """Return an independent seed for one consumer of random numbers.

    Args:
        seed: The parent seed.
        stream: The consumer.
        indices: Distinguish several consumers of one kind, such as the members of an ensemble.
    """
    return int(np.random.SeedSequence([seed, stream, *indices]).generate_state(1)[0])


def create_generator(seed: int) -> torch.Generator:
    """Return a CPU generator. Weights are drawn on the CPU, so that a seed gives one model on every device.

    Args:
        seed: The parent seed.
    """
    return torch.Generator().manual_seed(derive_seed(seed, RandomStream.WEIGHTS))
