-- A user's record is removed some time after its JWT has expired.
UPDATE records SET expires_at = body ->> 'expires_at' WHERE kind = 'user' AND json_valid(body);

-- A row's checksum is the digest of its content, plus its version. `digest` is defined in src/store/checksum.rs.
ALTER TABLE accounts ADD COLUMN checksum INTEGER NOT NULL DEFAULT 0;
UPDATE accounts SET checksum = digest(key, cluster, served, body) + version;

ALTER TABLE records ADD COLUMN checksum INTEGER NOT NULL DEFAULT 0;
UPDATE records SET checksum = digest(kind, id, owner, expires_at, unfinished, body) + version;

-- The clusters whose servers have not been compared with the store since it was restored.
CREATE TABLE restored (cluster TEXT NOT NULL PRIMARY KEY) STRICT, WITHOUT ROWID;

-- For counting the JWTs that are nearly full.
CREATE INDEX accounts_large ON accounts (cluster, octet_length(served)) WHERE octet_length(served) > 2048 AND state != 'deleted';

-- For keeping the index of bans in memory up to date.
CREATE INDEX bans_by_version ON records (version) WHERE kind = 'ban';
