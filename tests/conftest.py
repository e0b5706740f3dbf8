import jax
import matplotlib.pyplot as plt
import pytest

# Only the first is used unless a test asks for the others.
jax.config.update("jax_num_cpu_devices", 3)
plt.switch_backend("Agg")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")
