"""Several residual streams side by side, and the blocks that read and write them."""

from dataclasses import dataclass

from headway.models.blocks.basic import RMSNorm, Shapes, TableShape, linear, part


@dataclass(frozen=True, kw_only=True)
class StreamMix:
    """Makes one vector of all the streams:

        n = norm(streams)
        mean(sigmoid(up(silu(down(n) / count))) * n)

    `norm` goes stream by stream, with other weights for each, and the mean is over the streams.
    """

    count: int
    rank: int
    norm: RMSNorm

    def tensors(self, width: int) -> Shapes:
        return {
            **part("norm", self.norm, self.count * width),
            **linear("down", self.rank, self.count * width),
            **linear("up", self.count * width, self.rank),
        }


@dataclass(frozen=True, kw_only=True)
class HyperConnection(StreamMix):
    """Takes the place of a residual sum. The branch reads the streams' mix, and then

    streams[s] += 2 * sigmoid(inject(n)[s] / count) * branch(mix)
    """

    def tensors(self, width: int) -> Shapes:
        inject = linear("inject", self.count, self.count * width, sensitive=True)
        return super().tensors(width) | inject


@dataclass(frozen=True, kw_only=True)
class NgramHash:
    """Picks a row of a table for each head, from the latest tokens.

    With t[i] the token i places back, a head of n-grams takes the row

        offset + (t[0] * multipliers[0] ^ ... ^ t[n - 1] * multipliers[n - 1]) % size

    The heads are shared equally among n = 2, 3 and so on, in that order. From t[1] back, the first
    `end_token` stands in for all the tokens before it, as it does before the sequence's start.
    """

    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    end_token: int


@dataclass(frozen=True, kw_only=True)
class NgramInput:
    """Adds embeddings of the latest n-grams to the streams:

        e = concat(each head's row of the table)
        score[s] = key_norm(key(e))[s] @ query_norm(streams)[s] / sqrt(width)
        v[s] = sigmoid(sign(score[s]) * sqrt(max(abs(score[s]), 1e-6))) * value(e)
        streams += v + silu(conv(conv_norm(v)))

    The norms go stream by stream. `conv` is as in `DeltaRule`, with taps `dilation` tokens apart.
    """

    hash: NgramHash
    table: TableShape
    streams: int
    taps: int
    dilation: int
    norm: RMSNorm
    width: int
    """Of each stream. The size of the state depends on it."""

    @property
    def size(self) -> int:
        """Of `e`."""
        return len(self.hash.sizes) * self.table.columns

    @property
    def history_values(self) -> int:
        """The size of the convolution's latest inputs."""
        return (self.taps - 1) * self.dilation * self.streams * self.width

    @property
    def state_values(self) -> int:
        """A sequence keeps those inputs, and the tokens that the hash needs."""
        return self.history_values + len(self.hash.multipliers) - 1

    def tensors(self, width: int) -> Shapes:
        channels = self.streams * width
        shapes: Shapes = {"table.weight": self.table, "conv": (channels, self.taps)}
        for name in ("key_norm", "query_norm", "conv_norm"):
            shapes |= part(name, self.norm, channels)
        return shapes | linear("key", channels, self.size) | linear("value", width, self.size)
