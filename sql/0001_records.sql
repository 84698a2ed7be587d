-- The version of the latest commit.
CREATE TABLE position (version INTEGER NOT NULL) STRICT;
INSERT INTO position VALUES (0);

-- `body` is the record as JSON, less the served JWT. The other columns are derived from it, for queries.
CREATE TABLE accounts (
    key             TEXT NOT NULL,
    cluster         TEXT NOT NULL,
    version         INTEGER NOT NULL,
    generation      INTEGER NOT NULL,
    state           TEXT NOT NULL,
    name            TEXT NOT NULL,
    issuer          TEXT NOT NULL,
    expires_at      INTEGER,
    unfinished_from INTEGER,
    reserved_memory INTEGER NOT NULL,
    reserved_disk   INTEGER NOT NULL,
    served          TEXT NOT NULL,
    body            TEXT NOT NULL,
    PRIMARY KEY (key, cluster)
) STRICT;
CREATE INDEX accounts_by_version ON accounts (cluster, version);
CREATE INDEX accounts_by_name ON accounts (name, key);
CREATE INDEX accounts_expiring ON accounts (cluster, expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX accounts_unfinished ON accounts (cluster, unfinished_from) WHERE unfinished_from IS NOT NULL;
CREATE INDEX accounts_reserving ON accounts (cluster, key, reserved_memory, reserved_disk)
    WHERE reserved_memory > 0 OR reserved_disk > 0;

-- Status and metrics must not have to count a million rows.
CREATE TABLE account_counts (
    cluster TEXT NOT NULL,
    state   TEXT NOT NULL,
    issuer  TEXT NOT NULL,
    count   INTEGER NOT NULL,
    PRIMARY KEY (cluster, state, issuer)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER count_new_account AFTER INSERT ON accounts BEGIN
    INSERT INTO account_counts VALUES (new.cluster, new.state, new.issuer, 1) ON CONFLICT DO UPDATE SET count = count + 1;
END;

CREATE TRIGGER count_changed_account AFTER UPDATE ON accounts
WHEN old.state != new.state OR old.issuer != new.issuer BEGIN
    UPDATE account_counts SET count = count - 1 WHERE (cluster, state, issuer) = (old.cluster, old.state, old.issuer);
    INSERT INTO account_counts VALUES (new.cluster, new.state, new.issuer, 1) ON CONFLICT DO UPDATE SET count = count + 1;
END;

-- Every other kind of record.
CREATE TABLE records (
    kind       TEXT NOT NULL,
    id         TEXT NOT NULL,
    version    INTEGER NOT NULL,
    owner      TEXT,
    expires_at INTEGER,
    unfinished INTEGER NOT NULL,
    body       TEXT NOT NULL,
    PRIMARY KEY (kind, id)
) STRICT;
CREATE INDEX records_by_owner ON records (kind, owner, id) WHERE owner IS NOT NULL;
CREATE INDEX records_unfinished ON records (kind, id) WHERE unfinished;
CREATE INDEX records_expiring ON records (expires_at) WHERE expires_at IS NOT NULL;

-- Accounts whose served JWT not every server has confirmed. A row is written with the change, and removed lazily.
CREATE TABLE undelivered (
    cluster  TEXT NOT NULL,
    key      TEXT NOT NULL,
    version  INTEGER NOT NULL, -- of the first change that is owed
    observed INTEGER NOT NULL, -- the last generation that every server confirmed
    since    INTEGER NOT NULL,
    error    TEXT,
    PRIMARY KEY (cluster, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX undelivered_by_version ON undelivered (cluster, version);

CREATE TABLE audit (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    time    INTEGER NOT NULL,
    actor   TEXT NOT NULL,
    action  TEXT NOT NULL,
    account TEXT,
    cluster TEXT,
    outcome TEXT NOT NULL,
    detail  TEXT NOT NULL
) STRICT;
CREATE INDEX audit_by_account ON audit (account, id);
