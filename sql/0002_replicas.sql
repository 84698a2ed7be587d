-- Which history the store holds, as JSON. Its id is random, so that two stores are never taken for one.
ALTER TABLE position ADD COLUMN place TEXT;
UPDATE position SET place = json_object(
    'holds', json_object('history', lower(hex(randomblob(16))), 'version', 0),
    'ancestors', json_array(),
    'following', NULL
);

-- 'own' or 'peer' for a change that this or another replica wrote. 'repair' if only this one knows why it is owed.
ALTER TABLE undelivered ADD COLUMN origin TEXT NOT NULL DEFAULT 'repair';

-- Where a replicated log has the entry.
ALTER TABLE audit ADD COLUMN version INTEGER;

-- Audit entries that the replicated log does not have yet.
CREATE TABLE outbox (
    id    TEXT NOT NULL UNIQUE,
    due   INTEGER NOT NULL,
    entry TEXT NOT NULL
) STRICT;
