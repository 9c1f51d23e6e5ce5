"""Writes step.mlir, and PyTorch's loss curve to losses.txt. Requires the torch extra."""

from pathlib import Path

import torch
from problem import LEARNING_RATE, create_initial_weights, generate_batches
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import xdsl_shard

EXAMPLE_DIRECTORY = Path(__file__).parent
network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
initial_state = dict(zip(network.state_dict(), map(torch.from_numpy, create_initial_weights())))
data = [tuple(map(torch.from_numpy, batch)) for batch in generate_batches()]


def run_training_step(x, y, *weights):
    """Return the loss, followed by the updated weights."""

    def compute_loss(weights):
        prediction = torch.func.functional_call(network, dict(zip(initial_state, weights)), x)
        return (prediction - y).square().mean()

    gradients, value = torch.func.grad_and_value(compute_loss)(weights)
    return value, *(w - LEARNING_RATE * gradient for w, gradient in zip(weights, gradients))


examples = (*data[0], *initial_state.values())
program, _ = xdsl_shard.from_torch(make_fx(run_training_step)(*examples), examples)
(EXAMPLE_DIRECTORY / "step.mlir").write_text(f"{program!s}\n")

network.load_state_dict(initial_state)
optimizer = torch.optim.SGD(network.parameters(), LEARNING_RATE)
with (EXAMPLE_DIRECTORY / "losses.txt").open("w") as curve:
    for x, y in data:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(network(x), y)).backward()
        optimizer.step()
        print(f"{loss.item():.8g}", file=curve)
