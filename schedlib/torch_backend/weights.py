"""Knowing that a weight has not changed, without reading it on each call.

A tensor's version counter misses a write through `.data`. So its storage is marked copy-on-write,
with no copy alive: any write clears that mark, and moves no memory.
"""

import hashlib
from weakref import WeakKeyDictionary

import torch

_digests: WeakKeyDictionary[torch.UntypedStorage, bytes] = WeakKeyDictionary()


def fingerprint(tensor: torch.Tensor) -> tuple[bytes, int] | None:
    """None if its memory may be written from outside PyTorch: it is mapped, shared or NumPy's."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        return None
    if not torch._C._is_cow_tensor(tensor) or (digest := _digests.get(storage)) is None:
        if storage.is_shared():
            return None
        # Some operators only ask to write, so the contents decide. NumPy must see only a copy.
        contents = torch.empty(0, dtype=torch.uint8).set_(storage).clone().numpy()
        digest = _digests[storage] = hashlib.sha256(contents).digest()
        torch._lazy_clone(tensor.detach())
    return digest, tensor.storage_offset()
