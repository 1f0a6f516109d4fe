import json
from decimal import Decimal

import pytest

from support.system import eventually
from toolpost import Agent, Principal, UsageError, sql
from toolpost.diagnose.check import review
from toolpost.runtime.agent import engine_of

NAMED = {"name": "t", "description": "Find the customer's refunds."}
ANA = Principal("ana")


def call(made, arguments=None):
    return Agent(None, [made], store=":memory:").sync.call(made, arguments, ANA)


@pytest.fixture
def filled(column):
    column("INSERT INTO refunds (ref, who) VALUES ('A', 'ana'), ('B', 'ana'), ('C', 'bo')")


def test_values_are_bound_and_a_result_says_when_it_is_empty_or_cut(database, filled):
    made = sql.query(
        database,
        """SELECT ref FROM refunds -- a comment; with :words
        WHERE who = :who AND ref IN :refs AND (:only IS NULL OR ref = :only) ORDER BY ref;""",
        parameters={
            "refs": {"type": "array", "items": {"type": "string"}, "default": ["A", "B", "C"]},
            "only": {"type": ["string", "null"]},
        },
        bind={"who": lambda ctx: ctx.principal.id},
        max_rows=1,
        **NAMED,
    )
    assert (list(made.schema["properties"]), made.schema["required"]) == (["refs", "only"], [])
    assert json.loads(call(made, {"only": "B"}).result) == {"rows": [{"ref": "B"}]}
    assert "only the first 1" in call(made).result
    for arguments in ({"only": "C"}, {"only": "' OR 1=1 --"}, {"refs": []}):
        assert "No rows" in call(made, arguments).result


def test_money_is_exact_and_a_date_is_a_date(url, column):
    amount = "1234567.89" if url.startswith("sqlite") else "123456789012345678.91"
    parameters = {"amount": {"type": "number"}, "day": {"type": "string", "format": "date"}}
    text = "INSERT INTO refunds (amount, day) VALUES (:amount, :day)"
    made = sql.change(url, text, parameters=parameters, confirm=False, **NAMED)
    assert call(made, f'{{"amount": {amount}, "day": "2026-02-30"}}').status == "refused"
    assert call(made, f'{{"amount": {amount}, "day": "2026-02-03"}}').status == "done"
    found = call(sql.query(url, "SELECT amount, day FROM refunds", **NAMED)).result
    (row,) = json.loads(found, parse_float=Decimal)["rows"]
    assert (Decimal(row["amount"]), row["day"]) == (Decimal(amount), "2026-02-03")


def test_a_query_cannot_write_and_the_pool_is_left_as_it_was(database, filled, column):
    failed = call(sql.query(database, "DELETE FROM refunds", **NAMED))
    assert (failed.status, failed.result) == ("failed", "The tool failed.")
    call(sql.query(database, "SELECT ref FROM refunds", max_rows=1, **NAMED))
    column("INSERT INTO refunds (ref) VALUES ('D')")
    assert column() == ["A", "B", "C", "D"]


def test_the_database_cuts_a_slow_query_off(database, filled):
    tables = ", ".join(f"refunds t{number}" for number in range(24))
    slow = sql.query(database, f"SELECT max(t0.ref), count(*) FROM {tables}", timeout=0.3, **NAMED)
    assert call(slow).status == "failed"
    eventually(lambda: database.pool.checkedout() == 0)


@pytest.mark.parametrize(("who", "left"), [("nobody", "ABC"), ("ana", "ABC"), ("bo", "AB")])
def test_a_change_of_no_row_or_too_many_is_rolled_back(database, filled, column, who, left):
    text = "DELETE FROM refunds WHERE who = :who"
    made = sql.change(database, text, bind={"who": who}, confirm=False, **NAMED)
    assert (call(made).status == "done", column()) == (who == "bo", list(left))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("SELECT :a", "neither in parameters"),
        ("SELECT 1; SELECT 2", "one statement"),
        (" ", "is 0"),
    ],
)
def test_a_statement_is_checked_when_it_is_declared(text, problem):
    with pytest.raises(UsageError, match=problem):
        sql.query("sqlite://", text, **NAMED)


def test_check_tries_each_statement_and_changes_nothing(database, filled, column):
    options = {"description": NAMED["description"], "parameters": {"ref": {"type": "string"}}}
    tools = [
        sql.change(database, "DELETE FROM refunds WHERE ref = :ref OR 1 = 1", name="a", **options),
        sql.query(
            database, "SELECT nothing_such FROM refunds WHERE ref = :ref", name="b", **options
        ),
    ]
    found = [f for f in review(engine_of(Agent(None, tools)).config) if f.kind == "statement"]
    assert [(f.where, "nothing_such" in f.problem) for f in found] == [("b", True)]
    assert column() == ["A", "B", "C"]


def test_an_approver_is_shown_bound_values_but_no_credential():
    text = "UPDATE t SET token = :api_token WHERE who = :who"
    bind = {"who": "ana", "api_token": lambda ctx: "not-for-approvers"}
    made = sql.change("sqlite://", text, bind=bind, **NAMED)
    assert Agent(None, [made]).sync.call(made).bound == {"who": "ana", "api_token": "[masked]"}


def test_a_list_may_stand_in_brackets_and_a_time_keeps_its_moment(database, filled, column):
    text = "SELECT ref FROM refunds WHERE ref IN (:refs) AND who IN ( :who )"
    parameters = {"refs": {"type": "array"}, "who": {"type": "string"}}
    made = sql.query(database, text, parameters=parameters, **NAMED)
    found = call(made, {"refs": ["A", "C"], "who": "ana"}).result
    assert json.loads(found) == {"rows": [{"ref": "A"}]}
    is_postgres = database.dialect.name == "postgresql"
    column(f"CREATE TABLE times (at {'TIMESTAMPTZ' if is_postgres else 'DATETIME'})")
    column(f"INSERT INTO times VALUES ('2026-01-01 10:00:00{'Z' * is_postgres}')")
    parameters = {"at": {"type": "string", "format": "date-time"}}
    made = sql.query(database, "SELECT 1 FROM times WHERE at = :at", parameters=parameters, **NAMED)
    assert "No rows" not in call(made, {"at": "2026-01-01T18:00:00+08:00"}).result


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_an_operator_is_not_taken_for_a_comment(database):
    made = sql.query(database, "SELECT 5 # 3 AS x, '#' AS y -- both\n", **NAMED)
    assert json.loads(call(made).result) == {"rows": [{"x": 6, "y": "#"}]}


@pytest.mark.parametrize(
    "text",
    [
        "SELECT pay()",
        "WITH u AS (UPDATE t SET a = 1 RETURNING a) SELECT count(*) FROM u",
        "with gone as ( delete from t returning a) insert into log select max(a) from gone",
    ],
)
def test_a_change_whose_rows_cannot_be_counted_is_refused(text):
    with pytest.raises(UsageError, match="cannot be counted"):
        sql.change("sqlite://", text, **NAMED)


def test_a_null_in_brackets_matches_nothing_even_after_not(database, filled):
    text, parameters = "SELECT ref FROM refunds WHERE ref NOT IN (:x)", {"x": {"type": ["null"]}}
    assert "No rows" in call(sql.query(database, text, parameters=parameters, **NAMED)).result
