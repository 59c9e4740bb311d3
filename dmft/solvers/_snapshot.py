"""Where a long solve has got to, kept in a file so that a study can resume in the middle."""

import contextlib
import hashlib
import io
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np

from ..results._files import sealed, unsealed, write_atomically
from ..training._driver import LoopState
from ..training._model import Run

_SECONDS = 60.0  # between two writes


class Snapshot:
    """The finished replicas' runs, and the present ones' carries. Without a prefix it does nothing.

    Only arrays are stored, so the file's name must fix their meaning: the prefix stands for the
    problem and for dmft's own code, and a digest for the rest.
    """

    def __init__(self, prefix: pathlib.Path | None, identity: str):
        versions = jax.__version__, jax.default_backend()
        digest = hashlib.sha256(repr((identity, versions)).encode()).hexdigest()[:16]
        self.path = prefix and prefix.with_name(f"{prefix.name}.{digest}.snapshot")
        self.written = self.began = time.monotonic()

    def read(self, run: Run, carry: list[LoopState]) -> tuple[list[Run], list[LoopState], int]:
        """Return what was saved, given trees of its shapes; or after damage, a fresh start."""
        body = None
        with contextlib.suppress(OSError):
            body = self.path and unsealed(self.path.read_bytes())
        if body:
            with np.load(io.BytesIO(body)) as file:
                leaves, structure = jax.tree.flatten(([run] * int(file["runs"]), carry))
                saved = [file[f"arr_{number}"] for number in range(len(file) - 2)]
                if [(x.shape, x.dtype) for x in saved] == [(x.shape, x.dtype) for x in leaves]:
                    runs, carry = jax.tree.unflatten(structure, map(jnp.asarray, saved))
                    return runs, carry, int(file["place"])
        return [], carry, 0

    def write(self, runs: list[Run], carry: list[LoopState], place: int, *, is_last: bool) -> None:
        """Save, if it is due. The end of a long run is kept too, since another run may follow."""
        since = self.began if is_last else self.written
        if self.path is not None and time.monotonic() - since >= _SECONDS:
            buffer = io.BytesIO()
            np.savez(buffer, *jax.tree.leaves((runs, carry)), runs=len(runs), place=place)
            write_atomically(self.path, sealed(buffer))
            self.written = time.monotonic()
