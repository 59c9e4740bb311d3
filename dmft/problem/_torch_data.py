"""A task's examples from a PyTorch `Dataset` or `DataLoader`."""

from typing import Any

import numpy as np

_AT_ONCE, _COMPARED = 512, 16  # examples


def is_torch_data(value: object) -> bool:
    return any(kind.__module__.startswith("torch.utils.data") for kind in type(value).__mro__)


def read_torch_data(data: Any) -> tuple[Any, Any, Any, int | None]:
    """Return the inputs, the targets or else the labels, and a loader's batch size."""
    import torch
    from torch.utils import data as utils

    loader = data if isinstance(data, utils.DataLoader) else utils.DataLoader(data)
    dataset, sampler = loader.dataset, loader.sampler
    if isinstance(dataset, utils.IterableDataset):
        raise ValueError("An IterableDataset may never end: pass a Dataset that has a length")
    is_whole = type(sampler) in (utils.SequentialSampler, utils.RandomSampler)
    is_whole = is_whole and len(sampler) == len(dataset)
    if loader.batch_size is None or not (is_whole or type(sampler) is utils.SubsetRandomSampler):
        raise ValueError(
            "This DataLoader's sampler does not just shuffle its examples: pass a Subset, or its "
            "dataset with `weights=`"
        )
    rows = range(len(dataset)) if is_whole else [int(row) for row in sampler.indices]
    if not rows:
        raise ValueError("The Dataset is empty")

    def read(rows: Any) -> list[Any]:
        batches = [*utils.DataLoader(dataset, _AT_ONCE, sampler=rows, collate_fn=loader.collate_fn)]
        if not isinstance(batches[0], tuple | list) or len(batches[0]) != 2:
            raise ValueError("Each item of the Dataset must be a pair: an input and its target")
        columns = zip(*batches, strict=True)
        return [torch.cat(x) if torch.is_tensor(x[0]) else np.concatenate(x) for x in columns]

    with torch.random.fork_rng(devices=[]):
        try:
            first, again = (read(rows[:_COMPARED])[0] for _ in range(2))
            if not np.array_equal(first, again, equal_nan=True):
                raise ValueError(
                    "The Dataset gives other inputs each time, and a task's examples are fixed: "
                    "leave out its random transforms"
                )
            x, y = read(rows)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"The Dataset's items must be tensors or numbers, all of one shape ({error})"
            ) from error
    size = loader.batch_size if loader is data else None
    if torch.is_tensor(y) and y.is_floating_point():
        return x, y, None, size
    labels = np.asarray(y.cpu() if torch.is_tensor(y) else y)
    return x, None, labels.ravel() if labels.size == len(labels) else labels, size
