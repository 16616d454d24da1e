"""How a process that runs models allocates memory."""

import platform
import subprocess
import sys

import pytest

PAGE_FAULTS = """
import resource, torch
from bench.defenses.core.memory import keep_freed_memory

def activations():
    return [torch.ones(1 << 21) for _ in range(16)]

keep_freed_memory()
activations(), activations()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
activations()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_later_pass_reuses_the_memory_of_an_earlier_one():
    """In a new process, since this one has the setting already. The activations span 32,768 pages."""
    assert int(subprocess.check_output([sys.executable, "-c", PAGE_FAULTS])) < 3000
