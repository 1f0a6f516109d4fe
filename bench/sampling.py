"""Where toolpost's CPU goes, by looking at the stack on each tick of the CPU clock."""

import signal
from collections import Counter
from contextlib import contextmanager

# A sample belongs to the stage of the innermost frame whose path holds one of the stage's parts.
LOOP = {
    "SQLite": ["journal/database/sqlite.py"],
    "Building the journal's rows": ["toolpost/journal/"],
    "HTTP": ["aiohttp/", "selector_events.py", "client/http.py", "client/pool.py"],
    "Writing the request and reading the reply": ["toolpost/protocols/", "toolpost/client/"],
    "Validating, running and masking the call": ["toolpost/tools/", "runtime/call_check.py"],
    "Deciding, and folding events": ["toolpost/machine/"],
    "The driver": ["toolpost/runtime/", "toolpost/adapters/"],
}
GATEWAY = {
    "HTTP to the upstream": ["aiohttp/", "client/http.py", "client/pool.py"],
    "HTTP from the client": [
        "uvicorn/protocols/",
        "system/slow_clients.py",
        "gateway/response_writer.py",
    ],
    "Parsing, checking and translating": [
        "toolpost/protocols/",
        "basics/json_text.py",
        "gateway/translate.py",
    ],
    "Keys, routes, accounts and the log": ["toolpost/gateway/", "toolpost/client/"],
}
OTHER = "The event loop"


def stage_of(frame, stages):
    while frame:
        for stage, parts in stages.items():
            if any(part in frame.f_code.co_filename for part in parts):
                return stage
        frame = frame.f_back
    return OTHER


@contextmanager
def sampled(stages):
    """Gives a dict, which holds each stage's share afterwards. Only the main thread is seen."""
    counts, shares = Counter(), {}
    signal.signal(signal.SIGPROF, lambda _, frame: counts.update([stage_of(frame, stages)]))
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        yield shares
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    shares |= {stage: counts[stage] / counts.total() for stage in (*stages, OTHER)}
