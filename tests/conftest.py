import gc
import os
from contextlib import ExitStack

import jax
import matplotlib.pyplot as plt
import pytest

from mest_jax.runtime import settings
from mest_jax.runtime.scope import QUICK_TO_COMPILE

# Only the first is used unless a test asks for the others.
jax.config.update("jax_num_cpu_devices", 3)
plt.switch_backend("Agg")


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile as users' programs do")


def pytest_configure(config):
    # Most of the tests' time goes to compiling programs that then run for a millisecond.
    if not config.getoption("optimise"):
        flags = {**QUICK_TO_COMPILE, "xla_cpu_parallel_codegen_split_count": 1}
        os.environ["XLA_FLAGS"] = " ".join(f"--{k}={v}".lower() for k, v in flags.items())


def pytest_collection_finish():
    # The collector would otherwise walk every module, again and again.
    gc.freeze()


@pytest.fixture
def limit():
    """Changes `Settings` until the test ends."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(settings.override(**changes))


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")
