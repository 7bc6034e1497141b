"""Tells whether a weight has been written to, without reading it at every call.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So a
weight's storage is marked as copy-on-write instead, with nobody to share it. torch takes that mark
off, and copies nothing, before it gives anyone a pointer that can write.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import torch

from tensorkiln.pytorch.tensors import as_array

Fingerprint = tuple[bytes, int]
"""The digest of a weight's storage, and where in it the weight starts."""

is_marked: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor
address_of: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr

_SOLE_USE = 2
"""The use count of a storage with one tensor, as its Python object counts too."""


class WeightWatch:
    """Marks storages, and knows what each held then. Every graph shares the one watch."""

    def __init__(self) -> None:
        self.markings = 0
        """While this stays the same, no storage has lost its mark and got it back."""
        self._digests = weakref.WeakKeyDictionary[torch.UntypedStorage, bytes]()
        self._lock = threading.Lock()

    def fingerprints(
        self, weights: Mapping[int, torch.Tensor]
    ) -> tuple[dict[int, Fingerprint], int]:
        """Marks the weights, and returns their fingerprints and the count of markings.

        One that could be written to in spite of a mark is left out.
        """
        mappings = _PrivateMappings()
        with self._lock:
            found = {key: self._fingerprint(x, mappings) for key, x in weights.items()}
            return {key: x for key, x in found.items() if x}, self.markings

    def _fingerprint(
        self, weight: torch.Tensor, mappings: "_PrivateMappings"
    ) -> Fingerprint | None:
        storage = weight.untyped_storage()
        if not is_marked(weight) or storage not in self._digests:
            self._digests.pop(storage, None)
            if not _make_private(weight, mappings):
                return None
            # Counted first, as other threads read the mark and then the count without the lock.
            self.markings += 1
            try:
                torch._lazy_clone(weight.detach())
            except RuntimeError:  # The memory is not torch's own.
                self.markings -= 1
                return None
            contents = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage)
            self._digests[storage] = hashlib.sha256(as_array(contents).data).digest()
        return self._digests[storage], weight.storage_offset()


def _make_private(weight: torch.Tensor, mappings: "_PrivateMappings") -> bool:
    """Moves a weight out of a mapped file. Returns False if an array may be able to write to it."""
    storage = weight.untyped_storage()
    if not storage.resizable():
        # `Tensor.numpy` leaves a storage so, and its array holds a second tensor.
        own_uses = _SOLE_USE + (weight._base is not None)
        if torch._C._storage_Use_Count(storage._cdata) > own_uses:
            return False
        if mappings.hold(address_of(weight)):
            # Checkpoints are loaded so. torch can mark only memory that it allocated.
            storage._swap_data_ptr_(storage.clone())
    return True


class _PrivateMappings:
    """Knows where files are mapped so that writes reach neither them nor another process."""

    def hold(self, address: int) -> bool:
        return any(address in span for span in self._spans)

    @cached_property
    def _spans(self) -> list[range]:
        spans = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            bounds, permissions, _, _, inode, *_ = line.split()
            if permissions.endswith(b"p") and int(inode):
                spans.append(range(*(int(bound, 16) for bound in bounds.split(b"-"))))
        return spans


WATCH = WeightWatch()
