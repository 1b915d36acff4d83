"""The arrays that every form of an operation takes."""

from jaxtyping import Array, Float, Int, Shaped

# Attention
Heads = Float[Array, "rows length heads dim"]
KeyHeads = Float[Array, "rows length kv_heads dim"]
Positions = Int[Array, "rows length"]  # 0 starts a sequence; -1 is padding after a cached one, or an idle slot
Row = Float[Array, "length _heads dim"]

# Paged attention
Pages = Shaped[Array, "kv_heads pages page dim"]
Pools = tuple[Shaped[Array, "..."], ...]  # the keys' and the values' `Pages`; on a TPU, one array of both
Tables = Int[Array, "slots table"]  # each sequence's pages, in order
Lengths = Int[Array, " slots"]  # 0 for an idle slot
Queries = Float[Array, "slots heads dim"]  # scaled already

# Grouped products
TokenFeatures = Float[Array, "tokens _features"]
Matrices = Shaped[Array, "experts outputs inputs"]
Counts = Int[Array, " experts"]  # each a multiple of the tile

MASKED = -1e30  # the logit of a key that a query does not see
