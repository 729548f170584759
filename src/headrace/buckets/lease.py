"""Keeping two runs from writing under one URL. No clocks are compared, since those of two machines differ."""

import json
import logging
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from headrace.buckets.client import Bucket
from headrace.errors import HeadraceError, InputError, StorageError

KEY = ".headrace/lease.json"
RENEW_SECONDS = 2.0
STALE_SECONDS = 10.0
"""A lease that stays as it is for this long is that of a run that was killed."""


class Lease:
    """An object that its holder rewrites every few seconds, each time on condition that nobody else has.

    `owner` is equal for runs that a file lock already keeps apart, so one takes over from another at once.
    """

    def __init__(self, bucket: Bucket, owner: str) -> None:
        self._bucket, self._owner = bucket, owner
        self._closing, self._is_lost = threading.Event(), False
        self._version = self._take()
        self._thread = threading.Thread(target=self._renew, name="headrace lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._is_lost:
            raise taken_over(self._bucket)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with suppress(HeadraceError):  # It goes stale by itself.
            found = self._bucket.read(KEY)
            if found and self._owner.encode() in found.content:
                self._bucket.delete(KEY)

    def _take(self) -> Any:
        bucket = self._bucket
        first = found = bucket.read(KEY)
        if first and self._owner.encode() not in first.content:
            logging.getLogger("headrace").warning(
                "Waiting up to %g s to see whether the last run into %s has ended.",
                STALE_SECONDS,
                bucket.location,
            )
            deadline = time.monotonic() + STALE_SECONDS
            while found == first and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                found = bucket.read(KEY)
        is_free = found is None or found == first
        version = bucket.replace(KEY, self._content(), found and found.version) if is_free else None
        if version is None:
            raise InputError(f"Another run is using {bucket.location}. Wait for it, or choose another --out.")
        return version

    def _renew(self) -> None:
        while not self._is_lost and not self._closing.wait(RENEW_SECONDS):
            with suppress(HeadraceError):  # The run's own requests report a server that stays away.
                version = self._bucket.replace(KEY, self._content(), self._version)
                if version is None:  # An earlier renewal may have arrived though it seemed to fail.
                    found = self._bucket.read(KEY)
                    version = found.version if found and self._owner.encode() in found.content else None
                self._version, self._is_lost = version, version is None

    def _content(self) -> bytes:
        return json.dumps(
            {"owner": self._owner, "host": socket.gethostname(), "beat": uuid.uuid4().hex}
        ).encode()


def taken_over(bucket: Bucket) -> StorageError:
    return StorageError(
        f"Another run has taken over {bucket.location}, so this one stops. Wait for that run, or choose another --out."
    )
