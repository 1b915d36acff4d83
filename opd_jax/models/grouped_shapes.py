"""The arrays that every form of the grouped product takes."""

from jaxtyping import Array, Float, Int, Shaped

Tokens = Float[Array, "tokens _features"]
Matrices = Shaped[Array, "experts outputs inputs"]
Counts = Int[Array, " experts"]  # each a multiple of the tile
