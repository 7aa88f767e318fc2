"""The shell's commands on PostgreSQL."""

import pytest

from holdoff.cli import main
from tests.cli.shell_cases import ShellCases, check_a_running_controller_acts, plain_desk
from tests.servers.relay import refusing_port


@pytest.fixture
def desk(store, url, clock, capsys, tmp_path):
    return plain_desk(store, [url], clock, capsys, tmp_path)


class TestOnPostgres(ShellCases):
    pass


def test_a_running_controller_acts_on_the_shell(store, url):
    check_a_running_controller_acts(store, url)


def test_a_mistyped_store_is_an_error_and_is_never_created(server, url, sql, capsys):
    for arguments, problem in [
        ([url], "there is no table holdoff_records"),
        ([url, "--table", "jbos"], "there is no table jbos"),
        ([url, "--table", 'x"; --'], "is not a name"),
        ([server.url(database="jbos")], 'database "jbos" does not exist'),
    ]:
        assert main(["status", *arguments]) == 2
        assert problem in capsys.readouterr().err
    assert sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()") == []


def test_a_role_that_may_only_read_can_look_but_not_change(desk, url, sql):
    desk.add("job")
    ((schema,),) = sql("SELECT current_schema()")
    sql(f"CREATE ROLE viewer LOGIN; GRANT USAGE ON SCHEMA {schema} TO viewer")
    sql("GRANT SELECT ON holdoff_records TO viewer")
    desk.arguments = [url.replace("test@", "viewer@")]
    assert desk.rows("status")[-1] == "1 key: 1 new"
    desk.shell("abort", "job", status=2)
    assert "permission denied for table holdoff_records" in desk.errors


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://app:hunter2@{}/jobs",
        "postgresql://app@{}/jobs?password=hunter2",
        "postgresql://app:hunter2%zz@{}/jobs",
        "postgresql://app:x@hunter2@{}/jobs",
        "postgresql://app:hunter2/x@{}/jobs",
        "postgresql://app:12/hunter2@{}/jobs",
        "postgresql://app:12/hunter2?x@{}/jobs",
        "postgresql://app:hunter2 x@{}/jobs",
        "postgresql://app@{}/jobs?password=x&hunter2",
        "postgresql://app:hunter2@[{}/jobs",
    ],
)
def test_no_password_reaches_an_error(form, capsys):
    with refusing_port() as port:
        assert main(["status", form.format(f"127.0.0.1:{port}")]) == 2
    errors = capsys.readouterr().err
    assert "Connection refused" in errors or "percent-encode" in errors
    assert "hunter2" not in errors
