"""What ranks ask of a device, and what that leaves. The workers and `--dry-run` both judge the fit by it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

LARGE_GPU = 80 * 10**9  # the bytes assumed for a GPU that this machine does not have
# Each process on a GPU has a CUDA context, NCCL's buffers, cuBLAS's workspaces and CUDA graphs.
_PROCESS_BYTES = 2 << 30
_LONE_PROCESS_BYTES = 512 << 20  # with neither NCCL nor graphs
_PROCESS_SHARE = 1 / 16  # the most that this may be of a small GPU
_FRAGMENTATION = 1 / 8  # of the activations, for the gaps between the allocator's blocks
_LEAST_STATE_BYTES, _LEAST_STATE_SHARE = 512 << 20, 1 / 32  # of a default size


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

    @property
    def allowance(self) -> int:
        """The memory that no count of tensors shows."""
        if self.device == "cpu":
            return 0
        process = _LONE_PROCESS_BYTES if self.is_lone else _PROCESS_BYTES
        return int(min(process, self.free * _PROCESS_SHARE) + self.activations * _FRAGMENTATION)

    @property
    def least_state(self) -> int:
        """The floor of a default size."""
        return int(min(_LEAST_STATE_BYTES, self.free * _LEAST_STATE_SHARE)) if self.shares_spare else 0

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.allowance + self.state


@dataclass(frozen=True)
class DeviceLoad:
    demands: list[Demand]

    @property
    def free(self) -> int:
        """What the device had before any of these ranks loaded."""
        return max(demand.free for demand in self.demands)

    @property
    def spare(self) -> int:
        return self.free - sum(demand.total for demand in self.demands)

    @property
    def fits(self) -> bool:
        return self.spare >= sum(demand.least_state for demand in self.demands)

    @property
    def fits_tightly(self) -> bool:
        """Whether the ranks can still serve, by trying again in smaller passes and tiles when memory runs out."""
        return DeviceLoad([replace(demand, activations=demand.least_activations) for demand in self.demands]).fits

    @property
    def fits_without_state(self) -> bool:
        return DeviceLoad([replace(demand, state=0) for demand in self.demands]).fits

    @property
    def default_state(self) -> int:
        """Equal shares of half the spare memory. The other half is for pictures larger than the counted ones."""
        sharing = sum(demand.shares_spare for demand in self.demands)
        return max(self.spare // 2 // max(1, sharing), *(demand.least_state for demand in self.demands))

    def room_for(self, own: Demand) -> int:
        """What the other ranks leave this one, or an equal share if that is more."""
        return max(self.spare + own.total, self.free // len(self.demands))

    def describe(self) -> str:
        """Such as "41.1 GiB for weights, 12.5 GiB for activations and 3.6 GiB for CUDA's overhead"."""
        sizes = {
            "weights": sum(demand.weights for demand in self.demands),
            "activations": sum(demand.activations for demand in self.demands),
            "state": sum(demand.state for demand in self.demands),
            "CUDA's overhead": sum(demand.allowance for demand in self.demands),
        }
        *first, last = (f"{format_bytes(size)} for {use}" for use, size in sizes.items() if size)
        return f"{', '.join(first)} and {last}" if first else last


def loads_of(demands: Iterable[Demand]) -> dict[str, DeviceLoad]:
    by_device = defaultdict(list)
    for demand in demands:
        by_device[demand.device].append(demand)
    return {device: DeviceLoad(own) for device, own in by_device.items()}


def format_bytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
