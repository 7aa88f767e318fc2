"""Move money between two accounts in PostgreSQL."""

import psycopg

import holdoff


@holdoff.retry(holdoff.load().policy("postgres"))
def transfer(dsn, payer, payee, amount):
    with psycopg.connect(dsn) as db:  # commits at the end, or rolls back
        db.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        (balance,) = db.execute("SELECT balance FROM accounts WHERE name = %s", [payer]).fetchone()
        if balance < amount:
            raise ValueError(f"{payer} has only {balance}")
        db.execute("UPDATE accounts SET balance = balance - %s WHERE name = %s", [amount, payer])
        db.execute("UPDATE accounts SET balance = balance + %s WHERE name = %s", [amount, payee])
