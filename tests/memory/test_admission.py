"""The order in which requests get host memory, with no server around it."""

import asyncio
import random

import pytest

from service.memory.admission import Admission, Claim


def budget(limit=1600, wait=30):
    admission = Admission(wait)
    admission.limit = limit
    return admission


async def take(claim, size, more=0):
    admission = claim.admission
    if not await admission.expect(claim, claim.used + size, claim.used + size + more):
        return False
    admission.count(claim, size)
    assert admission.used_bytes <= admission.limit
    return True


def end(claim):
    claim.admission.count(claim, -claim.used)
    claim.admission.promise(claim, 0)


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_owners_take_turns():
    async def served():
        admission, order = budget(), []

        async def request(owner):
            claim = Claim(admission, owner)
            assert await take(claim, 1000)
            order.append(owner)
            await settle()
            end(claim)

        await asyncio.gather(*map(request, "aaaaaabbb"))
        return "".join(order)

    assert asyncio.run(served()) == "aabababaa"


def test_small_requests_pass_a_large_one_only_while_they_do_not_hold_it_up():
    async def scene():
        admission = budget()
        early, large, small, medium, late = (Claim(admission, "") for _ in range(5))
        await take(early, 800)
        waiting = asyncio.create_task(take(large, 1600))
        await settle()
        assert await take(small, 50)
        behind = [asyncio.create_task(take(medium, 400))]
        end(early)
        behind.append(asyncio.create_task(take(late, 50)))
        await settle()
        assert admission.used_bytes == 50
        end(small)
        assert await waiting and not any(task.done() for task in behind)
        end(large)
        assert all(await asyncio.gather(*behind))

    asyncio.run(scene())


def test_of_requests_that_wait_for_each_other_the_latest_is_refused():
    async def scene():
        admission = budget()
        first, second = Claim(admission, ""), Claim(admission, "")
        assert await take(first, 700) and await take(second, 700)
        growing = asyncio.create_task(take(first, 500))
        assert not await asyncio.wait_for(take(second, 500), 1)
        end(second)
        assert await growing

    asyncio.run(scene())


def test_inputs_do_not_pile_up_while_a_table_waits_for_more():
    async def scene():
        admission = budget()
        running, short, table, tiny, array = (Claim(admission, "") for _ in range(5))
        assert await take(running, 1000) and await take(short, 20, more=60)
        growing = asyncio.create_task(take(short, 1000))
        await settle()
        arriving = asyncio.create_task(take(table, 20, more=60))
        assert await take(tiny, 1, more=3) and await take(array, 80)
        await settle()
        assert not arriving.done()
        end(running)
        assert await growing and await arriving

    asyncio.run(scene())


def test_nobody_waits_for_stored_memory_or_for_too_long():
    async def scene():
        admission = budget(wait=0.05)
        await take(holder := Claim(admission, ""), 1000)
        tired = Claim(admission, "")
        assert not await take(tired, 1000) and tired.waited_seconds >= 0.05
        hopeful = asyncio.create_task(take(Claim(admission, ""), 1000))
        await settle()
        admission.count(holder, -1000)
        admission.count(None, 1000)
        await settle()
        assert hopeful.done() and not hopeful.result()

    asyncio.run(scene())


@pytest.mark.parametrize("seed", range(20))
def test_any_crowd_ends_and_leaves_nothing(seed):
    async def crowd():
        admission, dice = budget(), random.Random(seed)

        async def request(grows):
            claim = Claim(admission, dice.choice("abc"))
            try:
                size = int(1600 ** dice.random())
                assert await take(claim, size, more=3 * size * grows)
                for _ in range(grows * dice.randrange(4)):
                    await settle()
                    if not await take(claim, dice.randrange(300)):
                        return
                await settle()
            finally:
                end(claim)

        tasks = [asyncio.create_task(request(dice.random() < 0.5)) for _ in range(80)]
        for task in dice.sample(tasks, 10):
            await settle()
            task.cancel()
        outcomes = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 10)
        assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        assert (admission.used_bytes, admission.waiting) == (0, 0) and admission.has_room(Claim(admission, ""), 1600)

    asyncio.run(crowd())
