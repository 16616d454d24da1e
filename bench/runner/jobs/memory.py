"""Making work fit in memory."""

import gc
from collections.abc import Callable

import torch

from bench.defenses.core.memory import is_out_of_memory
from bench.defenses.core.speedups import forget_copies


def within_memory[T](attempt: Callable[[int], T], batch: int) -> T:
    """`attempt(batch)`, with the batch halved until it fits.

    Every call starts at the full batch, so that a chunk's result does not depend on the chunks before it.
    """
    while True:
        try:
            return attempt(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if batch == 1:
                error.add_note("Even one image per pass does not fit; give the matrix a smaller `chunk`.")
                raise
        # Outside the handler, where the traceback no longer holds the failed attempt's tensors.
        batch //= 2
        forget_copies()
        gc.collect()
        torch.cuda.empty_cache()
