"""Hiding the hardware's bfloat16. `python -m benchmarks.float32` is the `bench` command without it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def without_bfloat16() -> Iterator[None]:
    with (
        patch("torch.cuda.is_bf16_supported", return_value=False),
        patch("torch.cpu._is_avx512_bf16_supported", return_value=False),
    ):
        yield


if __name__ in ("__main__", "__mp_main__"):  # the second is its name in a worker, which does the computing
    _for_good = ExitStack()
    _for_good.enter_context(without_bfloat16())
if __name__ == "__main__":
    from bench.cli import main

    main()
