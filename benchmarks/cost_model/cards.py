"""A roofline model of a GPU, and of the host that feeds it. It knows no caches and no atomics."""

from dataclasses import dataclass

# In seconds.
HOST_LAUNCH, HOST_VIEW = 8e-6, 1.5e-6
SHORTEST_KERNEL = 2e-6
SERIAL_TURN = 0.3e-6  # a guess: one read from memory


@dataclass
class Card:
    """Its dense peaks, in FLOPs and bytes a second, and the `share` of each that kernels reach."""

    tensor_cores: float
    float32: float
    bandwidth: float
    share: float = 0.7

    def busy(self, cost):
        """The seconds that one operator keeps the card busy."""
        arithmetic = cost.flops / (self.tensor_cores if cost.on_tensor_cores else self.float32)
        memory = (cost.read + cost.written) / self.bandwidth
        scalar = 2 * cost.instructions / self.float32  # the peak counts two FLOPs an instruction
        overhead = SHORTEST_KERNEL * cost.launches + SERIAL_TURN * cost.serial_turns
        return max(arithmetic, memory, scalar) / self.share + overhead

    def seconds(self, ops):
        """The time for all of `ops`. The host runs ahead of the card until it has to wait."""
        host = card = 0.0
        for op in ops:
            host += op.cost.launches * HOST_LAUNCH or HOST_VIEW
            if op.cost.launches:
                card = max(card, host) + self.busy(op.cost)
            if op.sync:
                host = max(host, card) + HOST_LAUNCH
        return max(host, card)


# The 4090's share is fitted to timm's published speeds for rdnet_tiny and convnext_tiny, which a
# share of 0.7 misses by factors of 1.43 and 1.55. Nothing calibrates the H100.
CARDS = {
    'H100': Card(989e12, 67e12, 3.35e12),
    '4090': Card(165e12, 82.6e12, 1.008e12, share=0.7 * 1.49),
}
