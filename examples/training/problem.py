"""A small regression problem and its initial weights."""

import numpy as np

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 40, 30, 0.2


def create_initial_weights():
    random = np.random.RandomState(0)
    shapes = [(16, 4), (16,), (1, 16), (1,)]
    return [random.normal(0, 0.4, shape).astype(np.float32) for shape in shapes]


def generate_batches():
    random = np.random.RandomState(1)
    for _ in range(STEP_COUNT):
        x = random.normal(size=(BATCH_SIZE, 4)).astype(np.float32)
        yield x, np.sin(x[:, :1]) + 0.5 * x[:, 1:2] - 0.2 * x[:, 2:3] * x[:, 3:]
