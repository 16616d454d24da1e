"""Key spaces, and keys drawn from a secret.

A key is derived with SHAKE-256 and not with a library's generator: it keeps all 256 bits of the secret, and a key
file gives the same key on every machine and version.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SECRET_BYTES = 32


class KeyPart(ABC):
    """One named component of a key."""

    @abstractmethod
    def draw(self, secret: bytes) -> Tensor:
        """The value that this secret selects."""

    @abstractmethod
    def count(self) -> int:
        """How many values there are."""


KeySpace = Mapping[str, KeyPart]
Key = Mapping[str, Tensor]


@dataclass(frozen=True)
class Permutation(KeyPart):
    """An ordering of `size` positions (equation 4.4). Apply it with `permute`."""

    size: int

    def draw(self, secret: bytes) -> Tensor:
        return _words(secret, self.size).argsort(stable=True)

    def count(self) -> int:
        return math.factorial(self.size)


@dataclass(frozen=True)
class Mask(KeyPart):
    """`size` bits: half of them set (equation 4.5), or each free (equation 5.1). Apply it with `select`."""

    size: int
    balanced: bool = True

    def draw(self, secret: bytes) -> Tensor:
        if self.balanced:
            return Permutation(self.size).draw(secret) < self.size // 2
        return _words(secret, self.size) < 0

    def count(self) -> int:
        return math.comb(self.size, self.size // 2) if self.balanced else 1 << self.size


@dataclass(frozen=True)
class Seed(KeyPart):
    """A 63-bit integer, for a defense that expands its own key."""

    def draw(self, secret: bytes) -> Tensor:
        return _words(secret, 1)[0] & (2**63 - 1)

    def count(self) -> int:
        return 2**63


def derive(secret: bytes, purpose: str) -> bytes:
    """An independent secret for each purpose."""
    return hashlib.shake_256(secret + purpose.encode()).digest(SECRET_BYTES)


def draw_key(space: KeySpace, secret: bytes, device: torch.device | str = "cpu") -> Key:
    return {name: part.draw(derive(secret, name)).to(device) for name, part in space.items()}


def random_secret(rng: torch.Generator) -> bytes:
    """A secret for a guessed key. It is only as unpredictable as `rng`, so never protect a model with it."""
    return bytes(torch.randint(256, (SECRET_BYTES,), generator=rng, device=rng.device).tolist())


def count_keys(space: KeySpace) -> int:
    """The size of a key space: the product of its parts' sizes (equation 4.6)."""
    return math.prod(part.count() for part in space.values())


def permute(values: Tensor, order: Tensor) -> Tensor:
    """`values[..., order]`. A matrix in place of `order` is a relaxed permutation, which key recovery fits."""
    if order.is_floating_point():
        return values @ order.T
    return values.gather(-1, order.expand(values.shape))


def select(mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` where the mask is set. Floats in place of bits are a relaxed mask, which key recovery fits."""
    if mask.is_floating_point():
        return otherwise + mask * (chosen - otherwise)
    return torch.where(mask, chosen, otherwise)


def _words(secret: bytes, count: int) -> Tensor:
    stream = hashlib.shake_256(secret).digest(8 * count)
    return torch.from_numpy(np.frombuffer(stream, dtype="<i8").astype(np.int64))
