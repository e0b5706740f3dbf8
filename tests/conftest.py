import jax
import matplotlib

# Only the first is used unless a test asks for the others.
jax.config.update("jax_num_cpu_devices", 3)
matplotlib.use("Agg")
