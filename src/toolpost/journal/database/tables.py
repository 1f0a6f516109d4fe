"""The tables of each format. A released script never changes: add another."""

from toolpost.basics.errors import StoreError
from toolpost.journal.database.base import Transaction

SQLITE = {"ID": "TEXT", "TIME": "DOUBLE PRECISION", "CLUSTERED": "WITHOUT ROWID"}
POSTGRES = {"ID": 'TEXT COLLATE "C"', "TIME": "DOUBLE PRECISION", "CLUSTERED": ""}

_FORMAT_1 = """
    CREATE TABLE toolpost_runs (
        id {ID} PRIMARY KEY, agent TEXT NOT NULL, principal TEXT NOT NULL, status TEXT NOT NULL,
        title TEXT NOT NULL, created {TIME} NOT NULL, updated {TIME} NOT NULL, after_run {ID},
        start_key TEXT, head INTEGER NOT NULL, cancelled INTEGER NOT NULL DEFAULT 0, due {TIME},
        epoch INTEGER NOT NULL DEFAULT 0, lease_until {TIME} NOT NULL DEFAULT 0
    ) {CLUSTERED};
    CREATE INDEX toolpost_runs_status ON toolpost_runs (status, id);
    CREATE INDEX toolpost_runs_principal ON toolpost_runs (principal, id);
    CREATE INDEX toolpost_runs_unfinished ON toolpost_runs (principal)
        WHERE status IN ('running', 'waiting', 'in_doubt');
    CREATE INDEX toolpost_runs_due ON toolpost_runs (agent, due) WHERE due IS NOT NULL;
    CREATE INDEX toolpost_runs_after ON toolpost_runs (after_run) WHERE after_run IS NOT NULL;
    CREATE UNIQUE INDEX toolpost_runs_key ON toolpost_runs (principal, start_key)
        WHERE start_key IS NOT NULL;

    -- The journal itself. The rows of calls, requests and keys follow from it.
    CREATE TABLE toolpost_events (
        run_id {ID} NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run_id, seq)
    ) {CLUSTERED};

    CREATE TABLE toolpost_calls (
        run_id {ID} NOT NULL, id {ID} NOT NULL, tool TEXT NOT NULL, status TEXT NOT NULL,
        approver TEXT, at {TIME} NOT NULL, cost TEXT, currency TEXT NOT NULL,
        alive_until {TIME} NOT NULL DEFAULT 0, PRIMARY KEY (run_id, id)
    ) {CLUSTERED};
    CREATE INDEX toolpost_calls_pending ON toolpost_calls (at)
        WHERE status IN ('waiting', 'in_doubt');

    CREATE TABLE toolpost_requests (
        run_id {ID} NOT NULL, number INTEGER NOT NULL, model TEXT NOT NULL, at {TIME} NOT NULL,
        input_tokens BIGINT, output_tokens BIGINT, cost TEXT, currency TEXT NOT NULL,
        PRIMARY KEY (run_id, number)
    ) {CLUSTERED};

    CREATE TABLE toolpost_keys (
        key {ID} PRIMARY KEY, call_id {ID} NOT NULL, principal TEXT NOT NULL, status TEXT NOT NULL,
        arguments TEXT NOT NULL, result TEXT
    ) {CLUSTERED}
"""

_FORMAT_2 = """
    -- A process of format 1 that is still running fails at its next append.
    ALTER TABLE toolpost_runs RENAME COLUMN epoch TO lease_epoch;
    ALTER TABLE toolpost_runs ADD COLUMN tenant TEXT NOT NULL DEFAULT '';
    ALTER TABLE toolpost_runs ADD COLUMN conversation {ID} NOT NULL DEFAULT '';
    CREATE INDEX toolpost_runs_tenant ON toolpost_runs (tenant, id);
    -- Without these two, SQLite reads through a whole tenant for one person or one status.
    DROP INDEX toolpost_runs_principal;
    CREATE INDEX toolpost_runs_principal ON toolpost_runs (principal, tenant, id);
    CREATE INDEX toolpost_runs_undone ON toolpost_runs (tenant, status, id) WHERE status <> 'done';
    CREATE INDEX toolpost_runs_conversation ON toolpost_runs (conversation, status);
    -- A chat client's own id for the prompt.
    ALTER TABLE toolpost_runs ADD COLUMN message_id TEXT;
    CREATE INDEX toolpost_runs_message ON toolpost_runs (conversation, message_id)
        WHERE message_id IS NOT NULL;

    -- Each distinct list of tools, under the digest by which a run names it.
    CREATE TABLE toolpost_toolsets (digest {ID} PRIMARY KEY, body TEXT NOT NULL);

    -- Callers' names for their conversations.
    CREATE TABLE toolpost_conversations (
        tenant TEXT NOT NULL, principal TEXT NOT NULL, agent TEXT NOT NULL, name TEXT NOT NULL,
        id {ID} NOT NULL, latest {ID}, PRIMARY KEY (tenant, principal, agent, name)
    ) {CLUSTERED};
    CREATE INDEX toolpost_conversations_id ON toolpost_conversations (id);

    -- The values of sensitive arguments, which every view of their conversation masks.
    CREATE TABLE toolpost_hidden (
        conversation {ID} NOT NULL, digest {ID} NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (conversation, digest)
    ) {CLUSTERED};

    -- Attempts at writes that have no outcome yet. Their processes keep alive_until ahead.
    CREATE TABLE toolpost_attempts (
        id {ID} PRIMARY KEY, run_id {ID} NOT NULL, call_id {ID} NOT NULL,
        alive_until {TIME} NOT NULL, is_dead INTEGER NOT NULL DEFAULT 0
    ) {CLUSTERED};
    CREATE INDEX toolpost_attempts_run ON toolpost_attempts (run_id);
    INSERT INTO toolpost_attempts (id, run_id, call_id, alive_until)
        SELECT id, run_id, id, alive_until FROM toolpost_calls
        WHERE alive_until > 0 AND status IN ('running', 'in_doubt');

    ALTER TABLE toolpost_calls DROP COLUMN alive_until;
    ALTER TABLE toolpost_calls ADD COLUMN agent TEXT NOT NULL DEFAULT '';
    ALTER TABLE toolpost_calls ADD COLUMN tenant TEXT NOT NULL DEFAULT '';
    ALTER TABLE toolpost_calls ADD COLUMN principal TEXT NOT NULL DEFAULT '';
    ALTER TABLE toolpost_calls ADD COLUMN effect TEXT NOT NULL DEFAULT '';
    ALTER TABLE toolpost_calls ADD COLUMN spent_at {TIME};
    ALTER TABLE toolpost_calls ADD COLUMN conversation {ID} NOT NULL DEFAULT '';
    ALTER TABLE toolpost_calls ADD COLUMN turn TEXT NOT NULL DEFAULT '';
    -- These three are set only while the call stands in the way of a repeat.
    ALTER TABLE toolpost_calls ADD COLUMN identity {ID};
    ALTER TABLE toolpost_calls ADD COLUMN key {ID};
    ALTER TABLE toolpost_calls ADD COLUMN serial INTEGER;
    DROP INDEX toolpost_calls_pending;
    CREATE INDEX toolpost_calls_pending ON toolpost_calls (at, id)
        WHERE status IN ('waiting', 'deferred', 'in_doubt');
    CREATE INDEX toolpost_calls_identity ON toolpost_calls (conversation, identity)
        WHERE identity IS NOT NULL;
    CREATE INDEX toolpost_calls_key ON toolpost_calls (conversation, key) WHERE key IS NOT NULL;
    CREATE INDEX toolpost_calls_serial ON toolpost_calls (conversation, serial)
        WHERE serial IS NOT NULL;

    ALTER TABLE toolpost_requests ADD COLUMN cache_read_tokens BIGINT NOT NULL DEFAULT 0;

    -- A key outlives its run, so it keeps none of the call's words.
    ALTER TABLE toolpost_keys DROP COLUMN arguments;
    ALTER TABLE toolpost_keys DROP COLUMN result;

    -- A total is the sum of its usage after the time in since. Amounts are decimal text.
    CREATE TABLE toolpost_totals (
        id {ID} PRIMARY KEY, kind TEXT NOT NULL, tenant TEXT NOT NULL, name TEXT NOT NULL,
        subject TEXT NOT NULL, cap TEXT NOT NULL, seconds {TIME},
        used TEXT NOT NULL DEFAULT '0', since {TIME} NOT NULL DEFAULT 0
    ) {CLUSTERED};
    CREATE TABLE toolpost_usage (
        total {ID} NOT NULL, at {TIME} NOT NULL, source {ID} NOT NULL, amount TEXT NOT NULL,
        PRIMARY KEY (total, at, source)
    ) {CLUSTERED};

    -- Notices that some receiver has not yet taken.
    CREATE TABLE toolpost_notices (
        id {ID} PRIMARY KEY, run_id {ID} NOT NULL, agent TEXT NOT NULL, tenant TEXT NOT NULL,
        principal TEXT NOT NULL, at {TIME} NOT NULL, body TEXT NOT NULL,
        due {TIME} NOT NULL DEFAULT 0, tries INTEGER NOT NULL DEFAULT 0,
        received_by TEXT NOT NULL DEFAULT '[]'
    );
    CREATE INDEX toolpost_notices_due ON toolpost_notices (agent, due);

    -- The console's index, which trails the journal. A stale run has changed since it was read.
    ALTER TABLE toolpost_runs ADD COLUMN is_stale INTEGER NOT NULL DEFAULT 1;
    CREATE INDEX toolpost_runs_stale ON toolpost_runs (agent, id) WHERE is_stale = 1;
    CREATE TABLE toolpost_indexed (
        run {ID} PRIMARY KEY, events INTEGER NOT NULL, words TEXT NOT NULL, spent TEXT NOT NULL
    ) {CLUSTERED};
    CREATE TABLE toolpost_words (
        word {ID} NOT NULL, run {ID} NOT NULL, PRIMARY KEY (word, run)
    ) {CLUSTERED};
    CREATE INDEX toolpost_words_run ON toolpost_words (run);
    CREATE TABLE toolpost_deciders (
        run {ID} NOT NULL, call_id {ID} NOT NULL, decider TEXT NOT NULL, decided {TIME} NOT NULL,
        is_outsider INTEGER, PRIMARY KEY (run, call_id, decider)
    ) {CLUSTERED};
    CREATE INDEX toolpost_deciders_person ON toolpost_deciders (decider, decided, call_id);
    CREATE TABLE toolpost_spending (
        id {ID} PRIMARY KEY, agent TEXT NOT NULL, tenant TEXT NOT NULL, principal TEXT NOT NULL,
        day INTEGER NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, currency TEXT NOT NULL,
        times BIGINT NOT NULL, unpriced BIGINT NOT NULL, cost TEXT NOT NULL
    ) {CLUSTERED};
    CREATE INDEX toolpost_spending_day ON toolpost_spending (principal, day, tenant);
    CREATE INDEX toolpost_calls_queue
        ON toolpost_calls (status, at, id, agent, tenant, principal, approver, tool)
        WHERE status IN ('waiting', 'deferred', 'in_doubt');

    -- Sessions of the console that were ended.
    CREATE TABLE toolpost_signouts (session {ID} PRIMARY KEY, until {TIME} NOT NULL);

    -- One row, which is written to find out whether writing works.
    CREATE TABLE toolpost_health (id INTEGER PRIMARY KEY, at {TIME} NOT NULL)
"""

_FORMAT_3 = """
    -- A process of format 2 that is still running fails as it writes its next call.
    DROP INDEX toolpost_calls_identity;
    ALTER TABLE toolpost_calls DROP COLUMN identity;
    -- Whether the same action, asked for again, must take the call into account.
    ALTER TABLE toolpost_calls ADD COLUMN is_rival INTEGER NOT NULL DEFAULT 0;
    -- Of its request for approval: when that lapses, and when its asker had loaded its agent.
    ALTER TABLE toolpost_calls ADD COLUMN expires {TIME};
    ALTER TABLE toolpost_calls ADD COLUMN deployed {TIME} NOT NULL DEFAULT 0;
    -- A second scope that reaches the call: the one that it was escalated to, or first put to.
    ALTER TABLE toolpost_calls ADD COLUMN other_approver TEXT;
    ALTER TABLE toolpost_calls ADD COLUMN is_reopened INTEGER NOT NULL DEFAULT 0;
    -- When it was undone or released, which the next turn's model is told.
    ALTER TABLE toolpost_calls ADD COLUMN reversed_at {TIME};
    CREATE INDEX toolpost_calls_reversed ON toolpost_calls (conversation, reversed_at)
        WHERE reversed_at IS NOT NULL;
    CREATE INDEX toolpost_calls_held ON toolpost_calls (status, at, id)
        WHERE status IN ('approved', 'expired');
    CREATE INDEX toolpost_calls_lapsing ON toolpost_calls (run_id, id)
        WHERE status IN ('waiting', 'expired');
    DROP INDEX toolpost_calls_queue;
    CREATE INDEX toolpost_calls_queue ON toolpost_calls
        (status, at, id, agent, tenant, principal, approver, tool, expires, other_approver)
        WHERE status IN ('waiting', 'deferred', 'in_doubt');

    -- Two calls of a conversation that share a fingerprint ask for the same action.
    CREATE TABLE toolpost_fingerprints (
        conversation {ID} NOT NULL, fingerprint {ID} NOT NULL, call_id {ID} NOT NULL,
        run_id {ID} NOT NULL, PRIMARY KEY (conversation, fingerprint, call_id)
    ) {CLUSTERED};

    CREATE TABLE toolpost_former_keys AS SELECT * FROM toolpost_keys;
    DROP TABLE toolpost_keys;
    CREATE TABLE toolpost_keys (
        key {ID} NOT NULL, call_id {ID} NOT NULL, folded_key {ID}, principal TEXT NOT NULL,
        status TEXT NOT NULL, checksums TEXT NOT NULL DEFAULT '', PRIMARY KEY (key, call_id)
    ) {CLUSTERED};
    INSERT INTO toolpost_keys (key, call_id, principal, status)
        SELECT key, call_id, principal, status FROM toolpost_former_keys;
    DROP TABLE toolpost_former_keys;
    CREATE INDEX toolpost_keys_folded ON toolpost_keys (folded_key);

    -- What the next try at an action is to use, where an earlier one has left it a key.
    CREATE TABLE toolpost_idempotency_keys (
        action {ID} PRIMARY KEY, idempotency_key TEXT NOT NULL, run_id {ID} NOT NULL,
        call_id {ID} NOT NULL, was_sent INTEGER NOT NULL, is_keyed INTEGER NOT NULL
    ) {CLUSTERED};
    CREATE INDEX toolpost_idempotency_keys_run ON toolpost_idempotency_keys (run_id);

    -- The console's index now has amounts without their last zeros.
    UPDATE toolpost_runs SET is_stale = 1;

    -- Each set of writes that an agent has had at one time.
    CREATE TABLE toolpost_rosters (
        agent TEXT NOT NULL, digest {ID} NOT NULL, tools TEXT NOT NULL, PRIMARY KEY (agent, digest)
    );

    -- Each name of a tool that was renamed, for reports and for processes of an older deploy.
    CREATE TABLE toolpost_renames (
        agent TEXT NOT NULL, name TEXT NOT NULL, first_name TEXT NOT NULL, PRIMARY KEY (agent, name)
    );

    -- The console finds a person in any letter case.
    CREATE INDEX toolpost_runs_person ON toolpost_runs (lower(principal), tenant, id);

    ALTER TABLE toolpost_runs ADD COLUMN has_history INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX toolpost_runs_history ON toolpost_runs (conversation) WHERE has_history = 1;

    -- The run whose words a total's subject is, if a hook made it.
    ALTER TABLE toolpost_totals ADD COLUMN labelled_by {ID};
    CREATE INDEX toolpost_totals_label ON toolpost_totals (labelled_by)
        WHERE labelled_by IS NOT NULL;

    -- Each time that something was switched off. NULL stands for every agent, tenant or write.
    CREATE TABLE toolpost_switches (
        id {ID} PRIMARY KEY, agent TEXT, tenant TEXT, tool TEXT, off_by TEXT NOT NULL,
        reason TEXT NOT NULL, off_at {TIME} NOT NULL, on_by TEXT, on_at {TIME}
    );
    CREATE INDEX toolpost_switches_off ON toolpost_switches (off_at) WHERE on_at IS NULL;

    -- A run's labels, as digests.
    CREATE TABLE toolpost_labels (
        label {ID} NOT NULL, run_id {ID} NOT NULL, PRIMARY KEY (label, run_id)
    ) {CLUSTERED};
    CREATE INDEX toolpost_labels_run ON toolpost_labels (run_id);

    -- The audit's records of purged calls whose tools have keep=, with no other words.
    CREATE TABLE toolpost_kept (
        run_id {ID} NOT NULL, id {ID} NOT NULL, agent TEXT NOT NULL, tenant TEXT NOT NULL,
        principal TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run_id, id)
    ) {CLUSTERED};
    ALTER TABLE toolpost_calls ADD COLUMN is_kept INTEGER NOT NULL DEFAULT 0;

    -- What a gateway's keys used. It holds no content.
    CREATE TABLE toolpost_gateway_requests (
        batch {ID} NOT NULL, number INTEGER NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,
        at {TIME} NOT NULL, input_tokens BIGINT, output_tokens BIGINT,
        cache_read_tokens BIGINT NOT NULL, cost TEXT, currency TEXT NOT NULL,
        PRIMARY KEY (batch, number)
    ) {CLUSTERED};

    -- One row: where the store lives, and when it last found itself elsewhere.
    CREATE TABLE toolpost_origin (
        id INTEGER PRIMARY KEY, place TEXT NOT NULL, stamp BIGINT NOT NULL,
        restored {TIME} NOT NULL DEFAULT 0
    )
"""

SCRIPTS = [_FORMAT_1, _FORMAT_2, _FORMAT_3]
VERSION = len(SCRIPTS)


def version_of(transaction: Transaction) -> int:
    if not transaction.has_table("toolpost_format"):
        return 0
    return max(transaction.column("version", "SELECT version FROM toolpost_format"), default=0)


def check_not_newer(version: int, store: str) -> None:
    if version > VERSION:
        raise StoreError(
            f"The store {store} has format {version}, and this toolpost reads up to {VERSION}. "
            "Upgrade toolpost."
        )
