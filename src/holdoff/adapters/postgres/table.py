"""The table: its schema, and making sure that it is there and is ours."""

import errno
import re

from holdoff.adapters.postgres.address import Connection
from holdoff.core import values
from holdoff.core.state import StateError

_SCHEMA_VERSION = 1
_MARK = "holdoff records, schema "
_CREATION_LOCK = int.from_bytes(b"holdoff")
# Triggers, so that a row which a person or another program writes gets a new version, and is reported.
# A report is "=" and the key, or empty for "any key", since a payload holds under 8,000 bytes.
_SCHEMA = """
CREATE TABLE "{name}" (
    key text COLLATE "C" PRIMARY KEY,
    data text,
    version text NOT NULL DEFAULT gen_random_uuid()
);
COMMENT ON TABLE "{name}" IS '{mark}';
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


class Table:
    def __init__(self, name: str, server: str, may_create: bool) -> None:
        if not (isinstance(name, str) and re.fullmatch("[a-z_][a-z0-9_]{0,54}", name)):
            problem = "is not a name of up to 55 lower-case letters, digits and underscores"
            raise values.SettingError("table", f"{values.shown(name)} {problem}")
        self._name, self._server, self._may_create = name, server, may_create
        self.quoted = f'"{name}"'

    def prepare(self, db: Connection) -> None:
        """Set up a new connection, and create or check the table. The server may have been replaced since the last."""
        if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StateError(f"{self._server} has the encoding {encoding}, which cannot hold every key; use UTF8")
        # At a stricter level, a save that loses a race is an error.
        db.execute("SET default_transaction_isolation = 'read committed'")
        if self._may_create and self._comment(db) is None:
            with db.transaction():
                db.execute("SELECT pg_advisory_xact_lock(%s)", [_CREATION_LOCK])
                if self._comment(db) is None:  # unless another replica has just done this
                    db.execute(_SCHEMA.format(name=self._name, mark=f"{_MARK}{_SCHEMA_VERSION}"))
        self._check(self._comment(db))
        self._may_create = False  # a table that vanishes must not come back empty: every key would look deleted

    def _comment(self, db: Connection) -> str | None:
        """The table's comment, or None if there is no such table.

        It reads pg_class, since `to_regclass` may answer from a stale cache.
        """
        query = """SELECT coalesce(obj_description(oid, 'pg_class'), '') FROM pg_class
                   WHERE relname = %s AND pg_table_is_visible(oid)"""
        row = db.execute(query, [self._name]).fetchone()
        return None if row is None else str(row[0])

    def _check(self, comment: str | None) -> None:
        if comment is None:
            raise FileNotFoundError(errno.ENOENT, f"there is no table {self._name}", self._server)
        if comment == f"{_MARK}{_SCHEMA_VERSION}":
            return
        problem = "is not holdoff's"
        if comment.startswith(_MARK):
            version = values.shown(comment.removeprefix(_MARK))
            problem = f"has schema version {version}, not {_SCHEMA_VERSION}; upgrade holdoff to read it"
        raise StateError(f"the table {self._name} in {self._server} {problem}. It was left as it is")
