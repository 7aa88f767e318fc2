"""The tables: their schema, and making sure that they are there, are ours, and are up to date."""

import errno
import re

from holdoff.adapters.postgres.address import Connection, InsufficientPrivilege
from holdoff.core import values
from holdoff.core.state import StateError

_MARK = "holdoff records, schema "
_CREATION_LOCK = int.from_bytes(b"holdoff")
# Triggers, so that a row which a person or another program writes gets a new version, and is reported.
# A report is "=" and the key, or empty for "any key", since a payload holds under 8,000 bytes.
_RECORDS = """
CREATE TABLE "{name}" (
    key text COLLATE "C" PRIMARY KEY,
    data text,
    version text NOT NULL DEFAULT gen_random_uuid()
);
CREATE OR REPLACE FUNCTION "{name}_changed"() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER updated BEFORE UPDATE ON "{name}" FOR EACH ROW EXECUTE FUNCTION "{name}_changed"();
CREATE TRIGGER added_or_deleted AFTER INSERT OR DELETE ON "{name}" FOR EACH ROW EXECUTE FUNCTION "{name}_changed"();
CREATE TRIGGER emptied AFTER TRUNCATE ON "{name}" EXECUTE FUNCTION "{name}_changed"();
"""
# The new tables go beside the records. Each load reads the pause, so anyone may, and whoever may update the records may
# pause and keep a lease. If only the records were dropped, these tables are left over from another store.
_STORE_AND_LEASES = """
SELECT set_config('search_path', relnamespace::regnamespace::text, true) FROM pg_class WHERE oid = '"{name}"'::regclass;
DO $$
DECLARE
    records pg_class := (SELECT c FROM pg_class c WHERE oid = '"{name}"'::regclass);
    part regclass;
    writer oid;
BEGIN
    FOREACH part IN ARRAY ARRAY[to_regclass('"{name}_store"'), to_regclass('"{name}_leases"')] LOOP
        IF obj_description(part, 'pg_class') = 'part of {name}' THEN
            EXECUTE format('DROP TABLE %s', part);
        END IF;
    END LOOP;
    CREATE TABLE "{name}_store" (token text PRIMARY KEY DEFAULT gen_random_uuid(), paused_until float8);
    INSERT INTO "{name}_store" DEFAULT VALUES;
    GRANT SELECT ON "{name}_store" TO PUBLIC;
    CREATE TABLE "{name}_leases" (
        replica text PRIMARY KEY,
        work text NOT NULL,
        place text,
        shards int[] NOT NULL,
        expires_at timestamptz NOT NULL
    );
    FOREACH part IN ARRAY ARRAY['"{name}_store"', '"{name}_leases"']::regclass[] LOOP
        EXECUTE format('COMMENT ON TABLE %s IS %L', part, 'part of {name}');
        EXECUTE format('ALTER TABLE %s OWNER TO %s', part, records.relowner::regrole);
        FOR writer IN SELECT grantee FROM aclexplode(records.relacl) WHERE privilege_type = 'UPDATE' LOOP
            EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %s',
                part, CASE writer WHEN 0 THEN 'PUBLIC' ELSE writer::regrole::text END);
        END LOOP;
    END LOOP;
END $$;
"""
_SCHEMAS = (_RECORDS, _STORE_AND_LEASES)  # what each version adds
_NO_STORE_YET = "(SELECT NULL::text token, NULL::float8 paused_until, NULL::xid xmin) s"  # stands in under schema 1


class Table:
    """The table of records, and the two beside it. An older schema is left as it is until `will_write`."""

    def __init__(self, name: str, server: str, may_create: bool) -> None:
        if not (isinstance(name, str) and re.fullmatch("[a-z_][a-z0-9_]{0,54}", name)):
            problem = "is not a name of up to 55 lower-case letters, digits and underscores"
            raise values.SettingError("table", f"{values.shown(name)} {problem}")
        self.name, self._server, self._may_create, self.will_write = name, server, may_create, may_create
        self._token: str | None = None  # from the first time that the store had one
        self.identity: str | None = None

    def statement(self, text: str) -> str:
        """`text`, with the names of the tables filled in."""
        store = f'"{self.name}_store"' if self._token else _NO_STORE_YET
        return text.format(records=f'"{self.name}"', store=store, leases=f'"{self.name}_leases"')

    def prepare(self, db: Connection, is_new: bool) -> None:
        """Create, upgrade or check the tables, on each new connection: the server may be another than the last.

        It sets nothing for the session, which a pooler would give to someone else.
        """
        if self._token and not is_new:
            return
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StateError(f"{self._server} has the encoding {encoding}, which cannot hold every key; use UTF8")
        version, place = self._find(db)
        if version < len(_SCHEMAS) and self.will_write and self._token is None:
            self._upgrade(db, version)
            version, place = self._find(db)
        self._may_create = False  # a table that vanishes must not come back empty: every key would look deleted
        token = self._read_token(db) if version == len(_SCHEMAS) else None
        self.check_token(token)
        if token is not None:
            self._token, self.identity = token, f"{place}#{token}"

    def check_token(self, token: str | None) -> None:
        if self._token not in (None, token):  # all of our keys would look deleted
            problem = f"another store has taken the place of {self.name}. Put it back, or restart to use the new one"
            raise FileNotFoundError(errno.ENOENT, problem, self._server)

    def _read_token(self, db: Connection) -> str:
        store = f"{self.name}_store"
        is_there = db.execute("SELECT FROM pg_class WHERE relname = %s AND pg_table_is_visible(oid)", [store]).rowcount
        if not (row := is_there and db.execute(f'SELECT token FROM "{store}"').fetchone()):
            problem = f"the table {store} is missing or empty. It must be restored together with {self.name}"
            raise FileNotFoundError(errno.ENOENT, problem, self._server)
        return str(row[0])

    def _upgrade(self, db: Connection, found: int) -> None:
        try:
            with db.transaction():
                db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                db.execute("SELECT pg_advisory_xact_lock(%s)", [_CREATION_LOCK])
                for version in range(self._find(db)[0], len(_SCHEMAS)):  # none, if another has just done this
                    db.execute(_SCHEMAS[version].format(name=self.name))
                    db.execute(f"""COMMENT ON TABLE "{self.name}" IS '{_MARK}{version + 1}'""")
            return
        except InsufficientPrivilege:
            if not found:
                raise
        raise PermissionError(
            f"the table {self.name} in {self._server} has schema version {found}, and this role may not upgrade it."
            " Run `holdoff resume` on it once as the table's owner"
        )

    def _find(self, db: Connection) -> tuple[int, str]:
        """The schema's version, and where the table is. The version is 0 if it is yet to be created.

        It reads pg_class, since `to_regclass` may answer from a stale cache.
        """
        query = """SELECT coalesce(obj_description(oid, 'pg_class'), ''),
                          format('%%s/%%s.%%s', current_database(), relnamespace::regnamespace, relname)
                   FROM pg_class WHERE relname = %s AND pg_table_is_visible(oid)"""
        if (row := db.execute(query, [self.name]).fetchone()) is None:
            if self._may_create:
                return 0, ""
            raise FileNotFoundError(errno.ENOENT, f"there is no table {self.name}", self._server)
        comment, place = row
        problem = "is not holdoff's"
        if comment.startswith(_MARK):
            if (version := comment.removeprefix(_MARK)) in map(str, range(1, len(_SCHEMAS) + 1)):
                return int(version), place
            problem = f"has schema version {values.shown(version)}, not {len(_SCHEMAS)}; upgrade holdoff to read it"
        raise StateError(f"the table {self.name} in {self._server} {problem}. It was left as it is")
