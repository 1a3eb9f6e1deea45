import hypothesis
import jax

# Compiling takes most of the tests' time, and their programs are too small to need optimising.
jax.config.update("jax_disable_most_optimizations", True)

# The same examples on every run, so that a failure repeats tomorrow.
hypothesis.settings.register_profile(
    "jaxcl", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("jaxcl")
