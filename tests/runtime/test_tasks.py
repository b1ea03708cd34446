"""Work that outlives its caller."""

import asyncio
import gc
from contextlib import suppress

import pytest

from aenv_cli.errors import AenvError
from aenv_cli.runtime.tasks import SharedWork, to_the_end, uninterruptible

WAYS = {
    "uninterruptible": lambda work: uninterruptible(work)(),
    "to_the_end": lambda work: to_the_end(work()),
    "shared": lambda work: SharedWork().run("key", lambda _: work()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("kind", "has_traceback"), [(AenvError, False), (RuntimeError, True)])
def test_failure_after_the_caller_has_gone_is_logged_once(caplog, way, kind, has_traceback):
    async def story():
        begun, gone = asyncio.Event(), asyncio.Event()

        async def work():
            begun.set()
            with suppress(asyncio.CancelledError):  # Shared work is cancelled when its last caller leaves.
                await gone.wait()
            raise kind("the VMM has exited")

        caller = asyncio.create_task(WAYS[way](work))
        await begun.wait()
        caller.cancel()
        await asyncio.sleep(0.01)
        gone.set()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()} | {caller})
        assert caller.cancelled()

    gc.collect()
    caplog.clear()
    asyncio.run(story())
    gc.collect()  # asyncio complains of an unread failure when its task is freed.
    assert [(record.getMessage(), bool(record.exc_info)) for record in caplog.records] == [
        ("cannot finish work whose caller has gone: the VMM has exited", has_traceback)
    ]


@pytest.mark.parametrize("way", WAYS)
def test_failure_that_the_caller_gets_is_not_logged(caplog, way):
    async def work():
        raise AenvError("the VMM has exited")

    with pytest.raises(AenvError, match="has exited"):
        asyncio.run(WAYS[way](work))
    assert not caplog.records
