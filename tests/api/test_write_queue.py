import asyncio

from router.outputs.write_queue import WriteQueue


def test_waiting_streams_wake_in_order_with_other_work_between_them():
    async def run():
        queue, order = WriteQueue(), []

        async def stream(name, is_urgent=False):
            queue.add(waiter := queue.new_waiter(), is_urgent)
            await waiter
            order.append(name)

        streams = [asyncio.create_task(stream(index)) for index in range(100)]
        await asyncio.sleep(0)
        streams.pop(50).cancel()
        await asyncio.gather(stream("first token", is_urgent=True), *streams)
        return order

    order = asyncio.run(run())
    assert order.index("first token") < 20
    order.remove("first token")
    assert order == [*range(50), *range(51, 100)]


def test_writes_that_callers_never_take_do_not_stop_the_others():
    async def run():
        queue = WriteQueue()
        blocked = [asyncio.create_task(queue.track(asyncio.Future())) for _ in range(100)]
        await asyncio.sleep(0)
        queue.add(waiter := queue.new_waiter())
        await asyncio.sleep(0)
        was_held = not waiter.done()
        await asyncio.wait([waiter], timeout=30)
        return was_held, waiter.done(), any(each.done() for each in blocked)

    assert asyncio.run(run()) == (True, True, False)
