import asyncio
import os
import signal
import sys

from spanjudge.server.supervisor import Child


def test_a_process_that_cannot_be_started_again_at_once_is_started_later(tmp_path, monkeypatch, caplog):
    python, pid = tmp_path / "python", tmp_path / "pid"
    python.write_text(f'#!/bin/sh\necho $$ > "{pid}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))

    async def run():
        child = Child("writer", tmp_path / "data")
        try:
            async with asyncio.timeout(30):
                await child.ready.wait()
                first = int(pid.read_text())
                python.chmod(0o600)
                os.kill(first, signal.SIGKILL)
                while "cannot be started" not in caplog.text:
                    await asyncio.sleep(0.05)
                python.chmod(0o700)
                await child.ready.wait()
                assert int(pid.read_text()) != first
        finally:
            await child.stop()

    asyncio.run(run())
