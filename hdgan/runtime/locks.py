"""Inter-process locks that do not outlive their holder, on file systems with or without `flock`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from hdgan.runtime.progress import logger

LEASE_SECONDS, HEARTBEAT_SECONDS = 60.0, 2.0
POLL_INTERVAL_SECONDS = 0.25
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold the lock file `path`. Without `blocking`, raise `filelock.Timeout` if a live process holds it.

    Without `flock`, the lock is a lease that a heartbeat thread renews. The lease of a dead process expires at once on
    its own host, and after `LEASE_SECONDS` on another.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED:
            raise
        path.touch()  # As with `flock`, the file remains after release.
        lock = _acquire_lease(path.with_name(f"{path.name}.lease"), blocking)
    try:
        yield
    finally:
        lock.release()


def _acquire_lease(path: Path, blocking: bool) -> BaseFileLock:
    """Without `blocking`, wait only until the lease is renewed, which shows that its holder is alive."""
    from filelock import SoftFileLease

    heartbeat_times = set()

    def is_renewed() -> bool:
        with suppress(FileNotFoundError):
            heartbeat_times.add(path.stat().st_mtime_ns)
        return len(heartbeat_times) > 1

    lease = SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=lambda loss: logger.warning("Lost the lock %s (%s).", path, loss.reason),
    )
    if path.exists():
        logger.info("Waiting for the lock %s. If its holder is dead, it expires within %d s.", path, LEASE_SECONDS)
    lease.acquire(poll_interval=POLL_INTERVAL_SECONDS, cancel_check=None if blocking else is_renewed)
    return lease
