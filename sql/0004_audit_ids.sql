-- The id by which replicas know an audit entry, so that one which reaches the log twice is in the trail once.
ALTER TABLE audit ADD COLUMN noted_as TEXT;
CREATE UNIQUE INDEX audit_by_noted_id ON audit (noted_as) WHERE noted_as IS NOT NULL;
