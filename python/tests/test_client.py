"""Every lock feature, from threads."""

import ast
import asyncio
import contextlib
import gc
import os
import pickle
import queue
import re
import signal
import threading
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from unittest import mock

from support import PATIENCE, Case, wait_until

import yfs_lock


class Locks(Case):
    def test_a_block_holds_the_lock_and_tokens_rise(self):
        with self.client.lock("a") as first:
            self.assertTrue(first.held and not self.is_free())
            with self.assertRaises(TimeoutError) as raised, self.other.lock("a", timeout=0.02):
                self.fail("the block ran without the lock")
        self.assertIsInstance(raised.exception, yfs_lock.Timeout)
        self.assertEqual(pickle.loads(pickle.dumps(raised.exception)).code, 1)
        self.assertRaises(yfs_lock.NotHeld, first.check)
        with self.assertRaises(KeyError), self.other.lock("a", timeout=0) as second:
            raise KeyError
        self.assertTrue(second.token > first.token and self.is_free())

    def test_a_grant_spends_a_token_only_if_it_can_still_show_it(self):
        lock = self.client.lock("a")
        # Enough to have a loan with tokens to spare.
        for _ in range(24):
            with lock as grant:
                before = grant.token
        for _ in range(100):
            with lock:
                pass
            lock.acquire()
            lock.release()
        with lock as kept:
            pass
        self.assertEqual(lock.acquire().token, before + 2)
        lock.release()
        with lock as last:
            self.assertEqual((kept.token, last.token), (before + 1, before + 3))

    def test_acquire_and_release(self):
        lock = self.client.lock("a")
        lock.acquire()
        self.assertRaises(yfs_lock.Timeout, lock.acquire, 0.01)
        lock.release()
        self.assertRaises(yfs_lock.NotHeld, lock.release)
        with lock as grant:
            grant.release()
            self.assertTrue(self.is_free())

    def test_a_grant_that_nothing_refers_to_stays_held_until_its_client_is_closed(self):
        self.assertTrue(self.client.lock("a").try_acquire())
        self.assertTrue(yfs_lock.Client(self.address).lock("b").try_acquire())
        gc.collect()
        # After any release that this client might have sent.
        self.client.status()
        self.assertFalse(self.is_free("a") or self.is_free("b"))
        self.client.close()
        self.assertTrue(self.is_free("a"))

    def test_a_client_that_is_kept_for_a_dropped_grant_is_closed_after_its_loss(self):
        script = """
            import os, time
            def threads():
                yfs_lock.Client().close()
                return len(os.listdir("/proc/self/task"))
            breaker = yfs_lock.Client()
            breaker.status()
            before = threads()
            for name in range(10):
                yfs_lock.Client(on_loss=lambda *_: None).lock(name).acquire()
                breaker.break_lock(name)
            while threads() > before + 2:
                time.sleep(0.01)
        """
        self.finish(self.start(script))

    def test_a_bool_means_blocking_and_a_number_a_timeout(self):
        lock = self.client.lock("a", timeout=0)
        self.assertFalse(lock.locked())
        with self.other.lock("a") as grant, ThreadPoolExecutor() as pool:
            self.assertTrue(lock.locked())
            for result in [lock.acquire(False), lock.acquire(blocking=False), lock.acquire(True, 0.01)]:
                self.assertIs(result, False)
            self.assertRaises(yfs_lock.Timeout, lock.acquire, True)
            self.assertRaises(yfs_lock.Timeout, lock.acquire, timeout=0.01)
            waiter = pool.submit(lock.acquire, True, -1)
            self.wait_for_waiters(1)
            grant.release()
            waiter.result().release()
        with mock.patch.object(yfs_lock.Lock, "_acquire") as acquire:
            lock.acquire(True)
        acquire.assert_called_once_with(None)
        self.assertTrue(lock.acquire(blocking=False).held)

    def test_timedeltas_paths_and_uuids(self):
        name = uuid.uuid4()
        client = yfs_lock.Client(Path(self.folder, "locks"))
        with client, client.lock(name, Path("a/b"), value=name, at_least=timedelta(hours=1)) as grant:
            self.assertEqual(grant.names, [str(name), "a/b"])
            self.assertEqual(self.other.lock(-1, 2**64).acquire().names, ["-1", str(2**64)])
            self.assertEqual(self.other.leader(name).value, str(name))
        self.assertRaises(yfs_lock.Timeout, self.other.lock("a/b").acquire, timedelta(milliseconds=10))

    def test_a_stale_release_does_not_free_the_next_grant(self):
        lock = self.connect(on_loss=lambda *_: None).lock("a")
        lock.acquire()
        self.other.break_lock("a")
        successor = lock.acquire()
        with ThreadPoolExecutor() as pool:
            self.assertIsInstance(pool.submit(lock.release).exception(), yfs_lock.LockLost)
        self.assertTrue(successor.held)

    def test_an_entry_that_cannot_be_told_from_the_first_is_refused(self):
        lock = self.client.lock("a", slots=4)

        def nested():
            with lock as grant:
                return grant.held

        with lock as outer, contextlib.ExitStack() as first, contextlib.ExitStack() as second:
            self.assertTrue(nested())
            inner = first.enter_context(lock)
            self.assertRaisesRegex(yfs_lock.Conflict, "ExitStack", second.enter_context, lock)
            wait_until(lambda: self.other.status("a")[0].holder_count == 2)
            with ThreadPoolExecutor() as pool:
                self.assertRaises(yfs_lock.Conflict, pool.submit(lock.__exit__, None, None, None).result)
            first.close()
            self.assertEqual((outer.held, inner.held), (True, False))

    def test_threads_share_one_decorator(self):
        inside = []

        @self.client.lock("a")
        def work(number):
            inside.append(number)
            time.sleep(0.001)
            return len(inside), inside.pop()

        with ThreadPoolExecutor(8) as pool:
            self.assertEqual(list(pool.map(work, range(100))), [(1, number) for number in range(100)])
        self.assertEqual(work.__name__, "work")
        self.assertRaises(TypeError, self.client.lock("a"), lambda: (yield))

    def test_shared_and_several_locks(self):
        with self.client.lock("a", "b", shared=["a"]) as grant, self.other.lock("a", shared=True, timeout=0):
            self.assertEqual(grant.names, ["a", "b"])
            self.assertIsNone(self.other.lock("c", "b", shared=True).try_acquire())
            self.assertTrue(self.is_free("c"))

    def test_upgrade_and_downgrade(self):
        with self.client.lock("a", shared=True) as grant:
            before = grant.token
            with self.other.lock("a", shared=True):
                self.assertRaises(yfs_lock.Timeout, grant.upgrade, 0)
            grant.upgrade()
            self.assertGreater(grant.token, before)
            self.assertIsNone(self.other.lock("a", shared=True).try_acquire())
            grant.downgrade()
            self.other.lock("a", shared=True).acquire(0).release()
        self.assertTrue(self.is_free())

    def test_slots_and_a_minimum_hold(self):
        with self.client.lock("a", slots=3, take=2) as two, self.other.lock("a", slots=3) as one:
            self.assertEqual((two.slots, one.slots), ([0, 1], [2]))
            self.assertIsNone(self.other.lock("a", slots=3).try_acquire())
            self.assertRaises(yfs_lock.Conflict, self.other.lock("a", slots=4).acquire)
        self.client.lock("a", at_least=600).acquire().release()
        self.assertFalse(self.is_free())

    def test_a_hung_holder_loses_its_lock_at_its_maximum(self):
        client = self.connect(on_loss=lambda *_: None)
        with (
            self.assertRaisesRegex(yfs_lock.LockLost, "at_most"),
            client.lock("a", at_most=timedelta(seconds=0.05)),
        ):
            self.other.lock("a").acquire(PATIENCE)

    def test_a_waiter_that_holds_nothing_waits_through_an_outage(self):
        server = self.start("server = yfs_lock.Server(); print(server.address); input()")
        address = server.stdout.readline().strip()
        self.other, client = yfs_lock.Client(address + "?lease=10m"), yfs_lock.Client(address + "?lease=1s")
        with ThreadPoolExecutor() as pool, self.other, client:
            lock = client.lock("a", shared=True)
            with self.other.lock("a"):
                waiters = [pool.submit(lock.acquire), pool.submit(asyncio.run, lock.acquire_async())]
                self.wait_for_waiters(2)
                server.send_signal(signal.SIGSTOP)
                ended = wait(waiters, timeout=1.5, return_when=FIRST_COMPLETED).done
                server.send_signal(signal.SIGCONT)
            self.assertFalse(ended)
            self.assertEqual([waiter.result(PATIENCE).names for waiter in waiters], [["a"], ["a"]])

    def test_a_generator_leaves_its_own_slot(self):
        lock = self.client.lock("a", slots=2)

        def hold():
            with lock as grant:
                yield grant

        first, second = hold(), hold()
        grants = next(first), next(second)
        first.close()
        self.assertEqual([grant.held for grant in grants], [False, True])
        second.close()

    def test_leaders(self):
        watch = self.other.watch("a")
        self.assertIsNone(next(watch))
        self.assertRaises(yfs_lock.Timeout, watch.next, 0.01)
        with self.client.lock("a", value="here") as grant:
            self.assertEqual(next(watch), (grant.token, "here"))
            grant.set_value(b"there")
            self.assertEqual((next(watch).value, self.other.leader("a").value), ("there", "there"))
        self.assertIsNone(next(watch))

    def test_status_and_any_name(self):
        labelled = self.connect("?label=me")
        with labelled.lock(b"\xff\n", 42) as grant, ThreadPoolExecutor() as pool:
            waiter = pool.submit(self.client.lock("42").acquire)
            self.wait_for_waiters(1, 42)
            self.assertEqual([lock.name for lock in self.other.status()], ["42", "\udcff\n"])
            self.assertFalse(self.is_free("\udcff\n"))
            [lock] = self.other.status(contended=True)
            [holder] = lock.holders
            self.assertEqual((holder.pid, holder.label, holder.token), (os.getpid(), "me", grant.token))
            grant.release()
            self.assertFalse(waiter.result().has_waiters())

    def test_a_loss_is_told_and_raised(self):
        losses = queue.Queue()
        client = self.connect(on_loss=lambda *loss: losses.put(loss))
        with self.assertRaises(yfs_lock.LockLost) as raised, client.lock("a") as grant:
            self.assertTrue(self.other.break_lock("a"))
            self.assertEqual(losses.get(timeout=PATIENCE), ("a", grant.token))
            self.assertFalse(grant.held)
        self.assertEqual(raised.exception.reason, client.loss_reason("a", grant.token))
        self.assertEqual(raised.exception.reason.cause, "broken")
        self.assertIn("it was broken by", str(raised.exception))
        with self.assertRaises(KeyboardInterrupt), client.lock("a"):
            self.other.break_lock("a")
            raise KeyboardInterrupt
        self.assertFalse(self.other.break_lock("a"))

    def test_a_cached_lock_goes_back_only_after_on_return(self):
        flushed = []

        def flush(name, token):
            time.sleep(0.05)
            flushed.append(name)
            if name == "closer":
                client.close()

        client = self.connect("?cache=on", on_return=flush)
        for name in ("a", "closer", "b"):
            client.lock(name).acquire().release()
        self.assertEqual(flushed, [])
        for name, expected in [("a", ["a"]), ("closer", ["a", "closer"]), ("b", ["a", "closer", "b"])]:
            with self.other.lock(name, timeout=PATIENCE):
                self.assertEqual(flushed[: len(expected)], expected)

    def test_a_close_frees_locks_and_ends_waits(self):
        grant, failures = self.client.lock("a").acquire(), []
        waiter = threading.Thread(
            target=lambda: failures.append(self.assertRaises(yfs_lock.Error, self.client.lock("a").acquire))
        )
        waiter.start()
        self.wait_for_waiters(1)
        self.client.close()
        waiter.join()
        self.assertTrue(failures and self.is_free())
        self.assertRaises(yfs_lock.LockLost, grant.release)
        self.assertRaisesRegex(yfs_lock.Error, "closed", self.client.status)

    def test_an_embedded_server(self):
        server = yfs_lock.Server(f"unix:{self.folder}/socket")
        with server, yfs_lock.Client(server.address) as client, client.lock("a"):
            self.assertTrue(self.is_free())
        self.assertRaises(yfs_lock.Unavailable, yfs_lock.Client, server.address + "?timeout=10ms")

    def test_bad_arguments_are_named(self):
        for error, words, call in [
            (ValueError, "at least one", lambda: self.client.lock()),
            (ValueError, "cannot be empty", lambda: self.client.lock("").acquire()),
            (ValueError, "limit", lambda: self.client.lock("x" * 2000).acquire()),
            (ValueError, "timeout", lambda: self.client.lock("a", timeout=-1)),
            (ValueError, "timeout", lambda: self.client.lock("a", timeout=float("nan"))),
            (ValueError, "shared", lambda: self.client.lock("a", shared=["b"])),
            (ValueError, "slots", lambda: self.client.lock("a", take=2)),
            (ValueError, "misspelt", lambda: yfs_lock.Client(self.address + "?misspelt=1")),
            (TypeError, "NoneType", lambda: self.client.lock(None)),
            (TypeError, "address", lambda: yfs_lock.Client(7749)),
            (TypeError, "timeout", lambda: self.client.lock("a", timeout=True)),
            (TypeError, "at_least", lambda: self.client.lock("a", at_least="5m")),
            (ValueError, "at_most|maximum", lambda: self.client.lock("a", at_least=2, at_most=1).acquire()),
            (TypeError, "once", lambda: self.client.lock("a").acquire(1, 2)),
            (ValueError, "does not block", lambda: self.client.lock("a").acquire(False, 2)),
        ]:
            self.assertRaisesRegex(error, words, call)
        with mock.patch.dict(os.environ, YFS_SERVER=""):
            self.assertRaisesRegex(yfs_lock.Invalid, "YFS_SERVER", yfs_lock.Client)

    def test_the_stubs_name_what_the_extension_has(self):
        stubs = ast.parse(Path(yfs_lock.__file__).with_name("_native.pyi").read_text())
        classes = {node.name: node for node in stubs.body if isinstance(node, ast.ClassDef)}
        real = {name: it for name, it in vars(yfs_lock._native).items() if isinstance(it, type)}
        self.assertEqual(classes.keys(), real.keys())
        for name, node in classes.items():
            stubbed = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            self.assertEqual(stubbed - set(dir(object)), set(dir(real[name])) - {*dir(object), "__module__"})

    def test_the_examples_in_the_manual_run(self):
        page = (Path(__file__).parents[2] / "docs/python.md").read_text()
        examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        self.assertGreater(len(examples), 3)
        self.assertIn("token", self.finish(self.start("\n".join(examples))))
