"""Chex's two variants, for functions that are jitted already."""

import chex
import jax

both_variants = chex.variants(with_jit=True, without_jit=True)


class VariantsTest(chex.TestCase):
    def call(self, function, *arguments, **options):
        """Chex's `without_jit` only adds no `jit`, so those in `function` are switched off too."""
        with jax.disable_jit(self.variant.type == chex.ChexVariantType.WITHOUT_JIT):
            return self.variant(function)(*arguments, **options)
