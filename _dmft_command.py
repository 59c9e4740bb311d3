"""Starts the `dmft` command. It lies outside the package, to run before JAX is imported."""

import os


def main() -> None:
    # XLA logs a false error about CPU features for each program that it loads from the cache, and
    # reads its log level only once, on import. Real failures are exceptions, and still show.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from dmft.app import main as run

    run()
