"""Each defense's preprocessing time, as a share of a ResNet-20 training step on the same 128 images.

Run `python -m benchmarks.transforms [--device cuda] [--channels 1]` on a quiet machine.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from defenses import Classifier, Defense, draw_key
from defenses.bart import THESIS_GROUPS, BaRT
from defenses.bit_depth import BitDepth
from defenses.blockwise import Blockwise
from defenses.core.architectures import resnet20
from defenses.core.images import TensorImages
from defenses.core.network import Network
from defenses.core.recipe import Recipe
from defenses.core.training import Training
from defenses.dquant import DoubleQuantization
from defenses.jpeg import JPEG
from defenses.srp import SRP

BATCH, SIDE, CLASSES = 128, 32, 10
STEPS = 4  # in an epoch, over which its fixed costs are spread
DEFENSES: dict[str, Defense] = {
    "dquant": DoubleQuantization(),
    "shf": Blockwise(("shf",)),
    "neg": Blockwise(("neg",)),
    "ffx": Blockwise(("ffx",)),
    "shf+neg+ffx": Blockwise(("shf", "neg", "ffx")),
    "srp": SRP(),
    "jpeg": JPEG(),
    "bit-depth": BitDepth(),
    "bart, 7 groups": BaRT(groups=THESIS_GROUPS),
    "bart, 10 groups": BaRT(),
}


def milliseconds(work: Callable[[], object]) -> float:
    """The median over two seconds. The timer warms up, and waits for a GPU."""
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return 1000 * timer.blocked_autorange(min_run_time=2).median


def step_milliseconds(network: Network, x: Tensor) -> float:
    """One step of the real training loop, with no defense."""
    data = TensorImages(x.repeat(STEPS, 1, 1, 1), torch.arange(STEPS * BATCH) % CLASSES)
    recipe = Recipe(epochs=10**6, batch_size=BATCH)
    return milliseconds(partial(next, Training(Classifier(Defense(), network), data, recipe, seed=0).epochs())) / STEPS


def with_gradient(classifier: Classifier, x: Tensor, rng: torch.Generator) -> None:
    classifier.preprocess(x.detach().requires_grad_(), rng).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--channels", type=int, choices=(1, 3), default=3)
    options = parser.parse_args()
    shape, rng = (options.channels, SIDE, SIDE), torch.Generator(options.device).manual_seed(0)
    x = torch.randint(256, (BATCH, *shape), generator=rng, device=options.device) / 255  # noise: JPEG's slowest input
    network = Network(resnet20(shape, CLASSES)).to(options.device)
    step = step_milliseconds(network, x)
    print(f"ResNet-20 step: {step:.1f} ms on {options.device}, threads: {torch.get_num_threads()}\n")
    print("| Defense | ms | Share of a step | ms with its gradient |\n|---|---:|---:|---:|")
    for name, defense in DEFENSES.items():
        classifier = Classifier(defense, network, draw_key(defense.key_space(shape), bytes(32), options.device))
        forward = milliseconds(partial(classifier.preprocess, x, rng))
        attacked = milliseconds(partial(with_gradient, classifier, x, rng))
        print(f"| {name} | {forward:.1f} | {forward / step:.1%} | {attacked:.1f} |")


if __name__ == "__main__":
    main()
