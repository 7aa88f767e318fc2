CREATE TABLE "holdoff_records" (
    key text COLLATE "C" PRIMARY KEY,
    data text,
    version text NOT NULL DEFAULT gen_random_uuid()
);
COMMENT ON TABLE "holdoff_records" IS 'holdoff records, schema 2';
CREATE OR REPLACE FUNCTION "holdoff_records_changed"() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed text;
BEGIN
    IF TG_OP = 'UPDATE' AND NEW.version = OLD.version AND NEW.data IS DISTINCT FROM OLD.data THEN
        NEW.version := gen_random_uuid();
    END IF;
    IF TG_LEVEL = 'ROW' AND (TG_OP <> 'UPDATE' OR NEW.key = OLD.key) THEN
        changed := '=' || coalesce(NEW.key, OLD.key);
    END IF;
    PERFORM pg_notify(TG_TABLE_NAME, CASE WHEN octet_length(changed) < 7000 THEN changed ELSE '' END);
    RETURN NEW;
END $$;
CREATE TRIGGER updated BEFORE UPDATE ON "holdoff_records" FOR EACH ROW EXECUTE FUNCTION "holdoff_records_changed"();
CREATE TRIGGER added_or_deleted AFTER INSERT OR DELETE ON "holdoff_records" FOR EACH ROW EXECUTE FUNCTION "holdoff_records_changed"();
CREATE TRIGGER emptied AFTER TRUNCATE ON "holdoff_records" EXECUTE FUNCTION "holdoff_records_changed"();
INSERT INTO holdoff_records VALUES ('given-up', '{"version":1,"counted":4,"started":4,"started_at":null,"since":0.0,"progress":null,"tallies":{"user":4},"memory":{"backoff":4},"decision":{"action":"give_up","failure":{"code":"exit:1"},"kind":"user","attempts":4,"rule":"user","count":4,"limit":3}}', '6f1c2a52-0d0e-4c55-9a57-3f6d7c1b8e24');
INSERT INTO holdoff_records VALUES ('new', NULL, 'b7a4e0c9-52f3-4f0b-8d16-9c2e5a7d4f31');
CREATE TABLE "holdoff_records_store" (token text PRIMARY KEY DEFAULT gen_random_uuid(), paused_until float8);
COMMENT ON TABLE "holdoff_records_store" IS 'part of holdoff_records';
GRANT SELECT ON "holdoff_records_store" TO PUBLIC;
INSERT INTO holdoff_records_store VALUES ('0c9d5f0e-7a41-4b8e-b0d3-61f2a8c47e15', 'Infinity');
CREATE TABLE "holdoff_records_leases" (
    replica text PRIMARY KEY,
    work text NOT NULL,
    place text,
    shards int[] NOT NULL,
    expires_at timestamptz NOT NULL
);
COMMENT ON TABLE "holdoff_records_leases" IS 'part of holdoff_records';
INSERT INTO holdoff_records_leases VALUES ('3e1b7c5a9d204f68', 'all', NULL, '{0,1,255}', '2026-01-01 00:00:00+00');
