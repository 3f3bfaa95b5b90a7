"""The mixers that keep keys and values for the tokens so far."""

from dataclasses import dataclass

from headway.models.blocks.basic import RMSNorm, Shapes, linear, part
from headway.scheduling.tokens.state import FullKV, LayerState, SlidingWindowKV


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. With n frequencies, dimension i of a head pairs with i + n, and
    the dimensions from 2n on do not turn."""

    frequencies: tuple[float, ...]
    """The angle by which each pair turns for each position, with any scaling applied."""
    extended_len: int = 0
    """The length that the scaling reaches, since configs often leave their own limit as it was."""
    magnitude: float = 1.0
    """Multiplies the dimensions that turn. If all of them do, the attention's scale holds it."""


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Makes attention sparse. Positions form blocks of `block_size`, and a token attends only to
    the `top_k` best of the blocks that are complete at its position, and to the incomplete one.

        query = rope(q_norm(each head of q(x)))
        key = rope(k_norm(the mean of k(x) over the block)), turned for the block's first position
        score = the sum over heads of relu(query @ key)

    The RoPE is the attention's. Of blocks with equal scores, the earlier wins.
    """

    heads: int
    head_dim: int
    block_size: int
    top_k: int
    norm: RMSNorm

    @property
    def values_per_token(self) -> int:
        """A token keeps its `k(x)`, and its share of its block's key."""
        return self.head_dim + self.head_dim // self.block_size

    def tensors(self, width: int) -> Shapes:
        return {
            **linear("q", self.heads * self.head_dim, width),
            **linear("k", self.head_dim, width),
            **part("q_norm", self.norm, self.head_dim),
            **part("k_norm", self.norm, self.head_dim),
        }


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`o(attend(rope(q_norm(q(x))), rope(k_norm(k(x))), v(x)))`, over the whole sequence."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """Multiplies each product of a query and a key."""
    rope: Rope | None = None
    causal: bool = True
    """If false, a token also attends to the tokens after it."""
    qk_norm: RMSNorm | None = None
    """Applied to each head of the queries and of the keys."""
    v_norm: RMSNorm | None = None
    """Applied to each head of the values, with no weights."""
    qkv_bias: bool = False
    o_bias: bool = False
    output_gate: bool = False
    """If true, the input of `o` is multiplied by `sigmoid(gate(x))`."""
    sinks: bool = False
    """If true, each head has a learned logit that joins its softmax, unscaled and with no value."""
    k_as_v: bool = False
    """If true there is no `v`: `k(x)`, before its norm and its RoPE, takes the place of `v(x)`."""
    shares_kv: int = 0
    """If positive, the layer computes no keys or values. It reads those of the layer this many
    places before it, whose mixer has the same type and sizes."""
    indexer: Indexer | None = None
    """Only for causal attention that has no window, and shares no keys and values."""

    @property
    def state(self) -> LayerState:
        """What a sequence keeps in this layer from one step to the next."""
        values, heads = self._kv_size
        if self.indexer:
            return FullKV(values + self.indexer.values_per_token, heads + 1)
        return FullKV(values, heads)

    @property
    def _kv_size(self) -> tuple[int, int]:
        """A token's values in this layer's own cache, and their heads."""
        heads = 0 if self.shares_kv else self.kv_heads
        return 2 * heads * self.head_dim, heads

    def tensors(self, width: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = linear("q", queries, width, self.qkv_bias)
        if not self.shares_kv:
            shapes |= linear("k", keys, width, self.qkv_bias)
            shapes |= {} if self.k_as_v else linear("v", keys, width, self.qkv_bias)
            shapes |= part("k_norm", self.qk_norm, self.head_dim)
        if self.output_gate:
            shapes |= linear("gate", queries, width)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        shapes |= part("q_norm", self.qk_norm, self.head_dim)
        shapes |= part("indexer", self.indexer, width)
        return shapes | linear("o", width, queries, self.o_bias)


@dataclass(frozen=True, kw_only=True)
class SlidingAttention(Attention):
    """Attention over only the latest positions."""

    window: int
    """How many positions a token attends to, its own included."""

    @property
    def state(self) -> LayerState:
        return SlidingWindowKV(*self._kv_size, self.window)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA), in the absorbed form, which caches one short vector.

    q_plain, q_turned = each head of q_b(q_norm(q_a(x)))
    latent, k_turned = kv_a(x)
    latent = kv_norm(latent)
    query = concat(k_b[head] @ q_plain, rope(q_turned))
    key = concat(latent, rope(k_turned))
    o(each head's v_b[head] @ attend(query, key, latent))
    """

    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    """Of `q_plain`. The size of `q_turned` is twice the RoPE's number of frequencies."""
    value_dim: int
    scale: float
    rope: Rope
    norm: RMSNorm

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def state(self) -> LayerState:
        return FullKV(self.kv_rank + self.rope_dim, heads=1)

    def tensors(self, width: int) -> Shapes:
        return {
            **linear("q_a", self.q_rank, width),
            **part("q_norm", self.norm, self.q_rank),
            **linear("q_b", self.heads * (self.plain_dim + self.rope_dim), self.q_rank),
            **linear("kv_a", self.kv_rank + self.rope_dim, width),
            **part("kv_norm", self.norm, self.kv_rank),
            "k_b.weight": (self.heads, self.kv_rank, self.plain_dim),
            "v_b.weight": (self.heads, self.value_dim, self.kv_rank),
            **linear("o", width, self.heads * self.value_dim),
        }
