"""Settings for the tests and the docstring examples."""

import jax

jax.config.update("jax_enable_x64", True)
# Test programs are tiny, so nearly all their time goes into compiling them.
jax.config.update("jax_disable_most_optimizations", True)
