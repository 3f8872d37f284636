"""What ranks ask of a device, and what that leaves. The workers and `--dry-run` both judge the fit by it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.config.choices import Offload

HOST = "cpu"
LARGE_GPU = 80 * 10**9  # the bytes assumed for a GPU that this machine does not have
# Each process on a GPU has a CUDA context, NCCL's buffers, cuBLAS's workspaces and CUDA graphs.
_PROCESS_BYTES = 2 << 30
_LONE_PROCESS_BYTES = 512 << 20  # with neither NCCL nor graphs
_PROCESS_SHARE = 1 / 16  # the most that this may be of a small GPU
_FRAGMENTATION = 1 / 8  # of the activations, for the gaps between the allocator's blocks
_LEAST_STATE_BYTES, _LEAST_STATE_SHARE = 512 << 20, 1 / 32  # of a default size
_LEAST_CLAIM = 1 / 64  # of the device. A rank whose activations could not be counted is taken to have this much


class Visit(NamedTuple):
    """What an offloaded component holds during its turn."""

    weights: int
    activations: int
    least_activations: int


@dataclass(frozen=True)
class Demand:
    """What one rank asks of its device, in bytes."""

    device: str
    free: int  # as this rank found it
    weights: int
    activations: int = 0
    state: int = 0  # a `kv_size` or `request_memory` that was given for a GPU
    shares_spare: bool = False  # its state has the default size, which comes from what the others leave
    least_activations: int = 0  # once passes and decodes have been tried again at their smallest
    is_lone: bool = False  # it is its worker's one rank, and not an AR stage's
    kind: str = ""
    limit: int = 0  # its `device_memory`, which holds for all on the device
    adapters: int = 0  # the budget of a folder's
    offload: Offload = "none"
    visits: Sequence[Visit] = ()  # these come on top of the rest, and a device has only one at a time
    host_weights: int = 0  # the offloaded ones
    host_free: int = 0

    def during(self, visit: Visit) -> "Demand":
        weights, activations, least = visit
        return replace(self, weights=self.weights + weights, activations=activations, least_activations=least)

    @property
    def context(self) -> int:
        """The memory that CUDA takes outside torch's allocator."""
        process = _LONE_PROCESS_BYTES if self.is_lone else _PROCESS_BYTES
        return 0 if self.device == HOST else int(min(process, self.free * _PROCESS_SHARE))

    @property
    def allowance(self) -> int:
        """The memory that no count of tensors shows."""
        return 0 if self.device == HOST else self.context + int(self.activations * _FRAGMENTATION)

    @property
    def least_state(self) -> int:
        """The floor of a default size."""
        return int(min(_LEAST_STATE_BYTES, self.free * _LEAST_STATE_SHARE)) if self.shares_spare else 0

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.allowance + self.state + self.adapters

    @property
    def fullest(self) -> "Demand":
        """The rank during its largest visit."""
        return max(map(self.during, self.visits), key=lambda demand: demand.total, default=self)


@dataclass(frozen=True)
class DeviceLoad:
    demands: list[Demand]

    @property
    def free(self) -> int:
        """What the device had before any of these ranks loaded."""
        limits = [demand.limit for demand in self.demands if demand.limit]
        return min([max(demand.free for demand in self.demands), *limits])

    @property
    def at_peak(self) -> list[Demand]:
        """Each rank while the device has its largest visit."""
        visiting = max(self.demands, key=lambda demand: demand.fullest.total - demand.total)
        return [demand.fullest if demand is visiting else demand for demand in self.demands]

    @property
    def spare(self) -> int:
        return self.free - sum(demand.total for demand in self.at_peak)

    def peak_of(self, own: Demand) -> Demand:
        return next(peak for demand, peak in zip(self.demands, self.at_peak, strict=True) if demand is own)

    @property
    def fits(self) -> bool:
        return self.spare >= sum(demand.least_state for demand in self.demands)

    @property
    def fits_tightly(self) -> bool:
        """Whether the ranks can still serve, by trying again in smaller passes and tiles when memory runs out."""
        return DeviceLoad(list(map(_at_its_least, self.demands))).fits

    @property
    def fits_without_state(self) -> bool:
        return DeviceLoad([replace(demand, state=0, adapters=0) for demand in self.demands]).fits

    @property
    def default_state(self) -> int:
        """Equal shares of half the spare memory. The other half is for pictures larger than the counted ones."""
        sharing = sum(demand.shares_spare for demand in self.demands)
        return max(self.spare // 2 // max(1, sharing), *(demand.least_state for demand in self.demands))

    def room_for(self, own: Demand) -> int:
        """What the other ranks leave this one, or an equal share if that is more."""
        others = [demand for demand in self.demands if demand is not own]
        return max(self.free - sum(demand.total for demand in others), self.free // len(self.demands))

    def ceiling_for(self, own: Demand) -> int:
        """The most that the rank's allocator may hold, so that the ranks together stay within `free`.

        Each has what it was planned with, and a share of the spare memory that goes by its activations. Those that
        offload have the room of the largest visit, and its share, when it is their turn.
        """
        peaks = self.at_peak
        states = [self.default_state * demand.shares_spare for demand in peaks]
        left = self.spare - sum(states)
        if left < 0:  # it fits only tightly, so each gives up some of what it can do without
            claims = [demand.activations - demand.least_activations + 1 for demand in peaks]
        else:
            claims = [max(demand.activations, int(self.free * _LEAST_CLAIM)) for demand in peaks]
        ceiling = own.total - own.context + self.default_state * own.shares_spare
        for demand, peak, claim in zip(self.demands, peaks, claims, strict=True):
            if demand is own or (own.visits and peak is not demand):
                ceiling += peak.total - demand.total + left * claim // sum(claims)
        return ceiling

    def describe(self) -> str:
        """Such as "41.1 GiB for weights, 12.5 GiB for activations and 3.6 GiB for CUDA's overhead"."""
        peaks = self.at_peak
        sizes = {
            "weights": sum(demand.weights for demand in peaks),
            "activations": sum(demand.activations for demand in peaks),
            "state": sum(demand.state for demand in peaks),
            "adapters": sum(demand.adapters for demand in peaks),
            "CUDA's overhead": sum(demand.allowance for demand in peaks),
        }
        *first, last = (f"{format_bytes(size)} for {use}" for use, size in sizes.items() if size)
        return f"{', '.join(first)} and {last}" if first else last


def _at_its_least(demand: Demand) -> Demand:
    visits = [Visit(weights, least, least) for weights, _, least in demand.visits]
    return replace(demand, activations=demand.least_activations, visits=visits)


def loads_of(demands: Iterable[Demand]) -> dict[str, DeviceLoad]:
    """Offloaded weights are a load on the host."""
    by_device = defaultdict(list)
    for demand in demands:
        by_device[demand.device].append(demand)
        if demand.host_weights:
            by_device[HOST].append(Demand(HOST, demand.host_free, demand.host_weights))
    return {device: DeviceLoad(own) for device, own in by_device.items()}


def format_bytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
