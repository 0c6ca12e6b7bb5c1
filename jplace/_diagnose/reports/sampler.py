"""Calls a measurement on a timer and after transfers, within a small share of the time."""

import time
from collections.abc import Callable

from jplace._base.lifetime.monitor import Monitor
from jplace._base.lifetime.threads import Worker
from jplace._memory import ledger
from jplace._memory.stats import MemoryStats, observe

_INTERVAL_S = 0.01
_FREEING_S = 0.02
# Sampling may take this share of the elapsed time: counting live arrays holds the GIL.
_SHARE = 0.01
# Sampling time that may be spent in a burst, so that a short block is sampled at every transfer.
_ALLOWANCE_S = 0.01


class Sampler:
    """Observes the accounts that `find_accounts` gives, from the moment that it gives any.

    Any number of users share its samples and its thread, which runs while there is one.
    """

    name, finished = "sampler", 0

    def __init__(
        self,
        find_accounts: Callable[[], list[ledger.Account]],
        record: Callable[[list[MemoryStats]], None] = lambda _: None,
    ) -> None:
        self.lock = Monitor()
        self._find_accounts = find_accounts
        self._record = record
        self._accounts: list[ledger.Account] = []
        self._users: dict[object, int] = {}  # Each user's `_unplaced` at its start.
        self._worker: Worker | None = None
        self._paid_until = 0.0
        # What was in use at the newest user's first and highest samples.
        self._first = self._highest = 0
        self._unplaced = 0  # What was in use outside the ledger at the last sample.
        self._doubt = 0  # The margin for `_is_likely_peak`. Grows with each false alarm.

    def start(self, user: object = None) -> None:
        with self.lock:
            self._users[user] = 0
            self._first = self._highest = self._sample()
            self._users[user], self._paid_until, self._doubt = self._unplaced, 0, 0
            self._worker = self._worker or Worker(self.name)
            self._worker.start(self, self._tick)

    def last_sample(self, user: object = None) -> None:
        with self.lock:
            self._sample()
            # XLA frees a dropped array a moment later, which would pass for memory left behind.
            counted = [account.last_drop for account in self._accounts if account.has_stats]
            deadline = max(counted, default=0) + _FREEING_S
            while self._unplaced > self._users.get(user, 0) and time.monotonic() < deadline:
                time.sleep(0.001)
                self._sample()

    def leave(self, user: object = None) -> None:
        """Does not wait."""
        self._users.pop(user, None)
        if not self._users:
            self.lock.notify_all()

    def join_if_unused(self) -> None:
        with self.lock:
            worker = self._worker
            self.lock.wait_for(lambda: self._users or self._worker is None)
            has_ended = self._worker is not worker
        if worker is not None and has_ended:
            worker.join()

    def stop(self, *, cancel: bool = False) -> None:
        """For all its users."""
        if self._users and not cancel:
            self.last_sample()
        self._users.clear()
        self.lock.notify_all()

    def has_work(self) -> bool:
        return False

    def _tick(self) -> None:
        with self.lock:
            try:
                while not self.lock.wait_for(lambda: not self._users, _INTERVAL_S):
                    if time.monotonic() >= self._paid_until:
                        self._paid_sample()
            finally:
                for account in self._accounts:
                    account.watchers.pop(self._transferred, None)
                self._worker = None
                self.lock.notify_all()

    def _transferred(self) -> None:
        if not self._users:
            return
        if self._paid_until - time.monotonic() < _ALLOWANCE_S / _SHARE:
            self._paid_sample()
        elif self._is_likely_peak() and self._is_likely_peak(checks_ends=True):
            # A likely peak is sampled even over the time budget. Requiring a sixteenth more each
            # time, and twice the error of each false alarm, keeps the number of such samples
            # logarithmic.
            likely = self._unplaced + self._placed()
            if (error := likely - self._paid_sample()) > self._doubt:
                self._doubt = 2 * error

    def _is_likely_peak(self, checks_ends: bool = False) -> bool:
        margin = max((self._highest - self._first) // 16, self._doubt)
        return self._unplaced + self._placed(checks_ends) > self._highest + margin

    def _placed(self, checks_ends: bool = False) -> int:
        with ledger.lock:
            for account in self._accounts:
                account.forget_dead()
                if checks_ends:
                    account.recount_ends()
        return sum(account.placed for account in self._accounts)

    def _paid_sample(self) -> int:
        with self.lock:
            began = time.thread_time()
            in_use = self._sample()
            cost = time.thread_time() - began
            self._paid_until = max(self._paid_until, time.monotonic()) + cost / _SHARE
            return in_use

    def _sample(self) -> int:
        """Gives the bytes in use. The caller holds the lock."""
        accounts = self._accounts = self._accounts or self._find_accounts()
        if not accounts:
            return 0
        found = observe(accounts, patient=False)
        self._record(found)
        with ledger.lock:
            for account in accounts:
                if self._users:
                    account.watchers[self._transferred] = None
                # With allocator stats, a false alarm costs only a cheap sample.
                if not account.has_stats:
                    account.recount()
        in_use = sum(stats.in_use_bytes for stats in found)
        self._highest = max(self._highest, in_use)
        self._unplaced = in_use - self._placed()
        return in_use
