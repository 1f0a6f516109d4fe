"""What can go wrong where. Each seed turns some kinds off, and has its own rate for the rest."""

from collections import Counter

# For each place, the kinds of fault and the highest chance of each.
CHANCES = {
    "step": {  # before any callback of a process, which is to say at any await
        "crash": 0.0012,
        "freeze": 0.0012,
        "partition": 0.0008,
        "outage": 0.0003,
        "full disk": 0.0002,
        "power cut": 0.0002,
    },
    "read": {"slow store": 0.4, "slow answer": 0.35, "store error": 0.2},
    "write": {
        "slow store": 0.3,
        "slow answer": 0.3,
        "store error": 0.06,
        "failed commit": 0.06,
        "lost commit answer": 0.15,
        "deadlock": 0.08,
    },
    "beat": {"store error": 0.3, "lost commit answer": 0.4},  # the heartbeat's writes
    "look": {"store error": 0.4},  # and its reads
    "tool's pace": {"slow tool": 0.35},
    "tool": {
        "tool raises before acting": 0.15,
        "tool raises after acting": 0.15,
        "tool declines": 0.1,
    },
    "slow write": {  # the worst moment, which chance alone would seldom pick
        "crash": 0.1,
        "freeze": 0.15,
        "partition": 0.15,
        "outage": 0.3,
        "full disk": 0.1,
    },
    "shop's begin": {"shop is down": 0.1},
    "shop's commit": {
        "shop deadlocks": 0.1,
        "shop's commit is lost": 0.1,
        "shop's answer is lost": 0.15,
    },
    "hook": {"slow hook": 0.5, "hook raises": 0.04},
    "model": {"slow model": 0.2, "model error": 0.2, "cut reply": 0.04},
    "receiver": {"slow receiver": 0.2, "receiver raises": 0.3},
    "spelling": {"key in capitals": 0.2},
    "start": {"skewed clock": 0.6},
    "operations": {
        "deploy": 0.14,
        "restore": 0.04,
        "migration": 0.08,
        "purge": 0.06,
        "stop switch": 0.06,
    },
    "new chat": {"imported history": 0.3},
    "request": {"caller hangs up": 0.15},
}
KINDS = sorted({kind for kinds in CHANCES.values() for kind in kinds})


class Faults:
    def __init__(self, random, note, only=None):
        self.counts = Counter()
        self._random = random
        self._note = note
        strengths = {kind: random.choice([0, 0.4, 1, 1, 1, 1]) for kind in KINDS}
        if only:
            strengths = {kind: int(kind in only) for kind in KINDS}
        self.kinds = {kind for kind, strength in strengths.items() if strength}
        self._thresholds = {place: [] for place in CHANCES}
        self._totals = dict.fromkeys(CHANCES, 0.0)
        for place, kinds in CHANCES.items():
            for kind, chance in kinds.items():
                self._totals[place] += chance * strengths[kind]
                self._thresholds[place].append((self._totals[place], kind))

    def at(self, place):
        """The fault that strikes here, if any. The caller must inject it, since it is counted."""
        roll = self._random.random()
        if roll >= self._totals[place]:
            return None
        kind = next(kind for threshold, kind in self._thresholds[place] if roll < threshold)
        self.counts[kind] += 1
        self._note("fault:", kind)
        return kind

    def seconds(self, shortest, longest):
        """Each order of magnitude is equally likely."""
        return shortest * (longest / shortest) ** self._random.random()

    def stop(self):
        self._totals = dict.fromkeys(CHANCES, 0.0)
