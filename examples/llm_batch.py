"""Ask a model each prompt in a file. Run it again after a kill or a failure, and it asks only what has no answer.

    python llm_batch.py prompts.txt answers.db

It needs openai and tqdm. The client reads OPENAI_API_KEY and OPENAI_BASE_URL, and llm_server.py can play the service.
"""

import asyncio
import sqlite3
import sys
from pathlib import Path

import openai
from tqdm.asyncio import tqdm

import holdoff

MAIN_MODEL, SPARE_MODEL, MAX_TOKENS = "main-model", "spare-model", 500
config = holdoff.load(Path(__file__).with_suffix(".toml"))
client = openai.AsyncOpenAI(max_retries=0, timeout=60)


async def complete(model, prompt):
    messages = [{"role": "user", "content": prompt}]
    return await client.chat.completions.create(model=model, messages=messages, max_completion_tokens=MAX_TOKENS)


@holdoff.retry(config.policy("spare"))
async def ask_spare(prompt):
    return await complete(SPARE_MODEL, prompt)


@holdoff.retry(
    config.policy("main"),
    cost=lambda prompt: len(prompt) / 4 + MAX_TOKENS,
    settle=lambda reply: reply.usage.total_tokens,
    failover=ask_spare,
)
async def ask(prompt):
    return await complete(MAIN_MODEL, prompt)


async def main(prompts, answers):
    db = sqlite3.connect(answers)
    db.execute("CREATE TABLE IF NOT EXISTS batch (prompt TEXT PRIMARY KEY, answer TEXT, error TEXT)")
    with db, open(prompts) as lines:
        db.executemany("INSERT OR IGNORE INTO batch (prompt) VALUES (?)", ([p.strip()] for p in lines if p.strip()))
    # Those that failed last time go last, so that they cannot make the batch look hopeless.
    rows = db.execute("SELECT prompt FROM batch WHERE answer IS NULL ORDER BY error IS NOT NULL, rowid")
    left = [prompt for (prompt,) in rows]
    try:
        # `ask` has retried already, and the `llm` policy does not retry what another has given up on.
        async with client, holdoff.RetryQueue(config.policy("llm"), ask, workers=20) as queue:
            async for done in tqdm(queue.map(left)):
                answer = None if done.error else done.value.choices[0].message.content
                error = None if answer is not None else repr(done.error or "no text")
                with db:
                    db.execute("UPDATE batch SET answer = ?, error = ? WHERE prompt = ?", (answer, error, done.item))
    finally:
        failed = db.execute("SELECT prompt, error FROM batch WHERE error IS NOT NULL").fetchall()
        for prompt, error in failed:
            print(f"failed: {prompt}: {error}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
