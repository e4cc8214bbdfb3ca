"""`achat`, `agenerate` and `astream`."""

import asyncio
import os

import pytest

import trelliq
from support import TIMEOUT, user

SEEDED = {"max_tokens": 12, "temperature": 1, "seed": 3, "ignore_eos": True}


@pytest.fixture
def llm(plain_model, device):
    with trelliq.load(plain_model, device, deterministic=True) as loaded:
        yield loaded


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_replies_equal_the_blocking_ones(llm):
    async def main():
        pieces = [piece.text async for piece in llm.astream(user("Hi"), **SEEDED)]
        return "".join(pieces), await llm.achat(user("Hi"), **SEEDED), await llm.agenerate(["a", "b"], **SEEDED)

    streamed, chat, batch = run(main())
    assert streamed == chat.text == llm.chat(user("Hi"), **SEEDED).text
    assert [reply.text for reply in batch] == [reply.text for reply in llm.generate(["a", "b"], **SEEDED)]


def test_hundreds_of_tasks_share_one_file(llm):
    async def main():
        files = len(os.listdir("/proc/self/fd"))
        tasks = [asyncio.create_task(llm.agenerate([5 + number], **SEEDED)) for number in range(300)]
        await tasks[0]
        assert len(os.listdir("/proc/self/fd")) <= files + 1
        return await asyncio.gather(*tasks)

    expected = llm.generate([[5 + number] for number in range(300)], **SEEDED)
    assert [reply.token_ids for reply in run(main())] == [reply.token_ids for reply in expected]


def test_cancelling_or_leaving_frees_the_pages(llm):
    async def main():
        task = asyncio.create_task(llm.agenerate(["a", "b"], ignore_eos=True))
        await until(lambda: llm.stats().running == 2)
        task.cancel()
        async for _ in llm.astream("c", ignore_eos=True):
            break
        await until(lambda: llm.stats().used_pages == 0)
        assert task.cancelled()

    run(main())
    assert llm.stats().steps < llm.context


def test_errors_and_closing_reach_the_task(llm):
    async def main():
        with pytest.raises(trelliq.ArgumentError, match="top_p"):
            await llm.agenerate("a", top_p=2)
        with pytest.raises(ZeroDivisionError):
            await llm.agenerate("a", constraint=lambda _: 1 / 0)
        task = asyncio.create_task(llm.agenerate("a", ignore_eos=True))
        await until(lambda: llm.stats().running == 1)
        llm.close()
        return await task

    assert run(main()).finish_reason == "cancelled"
