"""filelock's interface."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import Case

import yfs_lock
from yfs_lock import FileLock, Timeout


class FileLocks(Case):
    def setUp(self):
        super().setUp()
        self.path = Path(self.folder, "new ?&%, é", "a.lock")

    def is_taken(self, path=None):
        try:
            with FileLock(path or self.path, timeout=0):
                return False
        except Timeout as timeout:
            self.assertEqual(pickle.loads(pickle.dumps(timeout)).lock_file, str(path or self.path))
            return True

    def test_it_is_re_entrant(self):
        lock = FileLock(self.path)
        with lock as same, lock.acquire():
            self.assertEqual((same, lock.lock_counter, self.is_taken()), (lock, 2, True))
            self.assertRaisesRegex(RuntimeError, "Deadlock", FileLock(self.path).acquire)
        self.assertFalse(lock.is_locked or self.is_taken())
        lock.acquire()
        lock.acquire()
        lock.release(force=True)
        lock.release()
        self.assertFalse(self.is_taken())
        lock.acquire()
        del lock, same
        self.assertFalse(self.is_taken())

    def test_all_spellings_are_one_lock(self):
        with FileLock(self.path):
            Path(self.folder, "folder").symlink_to(self.path.parent)
            Path(self.folder, "file").symlink_to(self.path)
            for spelling in ["folder/a.lock", "file", "folder/../folder/./a.lock"]:
                self.assertTrue(self.is_taken(f"{self.folder}/{spelling}"))
            self.assertTrue(self.is_taken(os.path.relpath(self.path)))
            self.assertFalse(self.is_taken(self.path.with_name("b.lock")))
        self.assertEqual(os.listdir(self.path.parent), [".yfs-locks"])

    def test_threads_hold_it_each_or_together(self):
        for thread_local in (True, False):
            lock = FileLock(self.path, thread_local=thread_local, blocking=False)
            with lock, ThreadPoolExecutor() as pool:
                refusal = pool.submit(lambda lock=lock: lock.acquire() and lock.release()).exception()
                self.assertEqual(isinstance(refusal, Timeout), thread_local)

    def test_a_wait_ends_with_its_timeout_or_its_cancel_check(self):
        with FileLock(self.path):
            answers = iter([False, True])
            self.assertRaises(Timeout, FileLock(self.path, 0.02).acquire)
            self.assertRaises(
                Timeout, FileLock(self.path, 600).acquire, None, 0.01, cancel_check=answers.__next__
            )
            self.assertEqual(list(answers), [])

    def test_a_bad_path_is_refused_as_open_would(self):
        Path(self.folder, "loop").symlink_to("loop")
        self.assertRaises(IsADirectoryError, FileLock(self.folder).acquire)
        self.assertRaises(FileNotFoundError, FileLock("").acquire)
        self.assertRaisesRegex(OSError, "Too many levels.*loop", FileLock(f"{self.folder}/loop").acquire)
        self.assertRaisesRegex(ValueError, "null byte", FileLock("\0").acquire)

    def test_singletons(self):
        lock = FileLock(self.path, is_singleton=True)
        self.assertIs(FileLock(f"{self.path.parent}/./a.lock", is_singleton=True), lock)
        self.assertRaisesRegex(ValueError, "timeout", FileLock, self.path, 1, is_singleton=True)

    def test_the_folder_is_shared_as_its_parent_is_but_not_in_a_sticky_one(self):
        for parent, folder, expected in [(0o770, ".yfs-locks", 0o770), (0o1777, ".a.lock.yfs-locks", 0o700)]:
            self.path.parent.mkdir(exist_ok=True)
            self.path.parent.chmod(parent)
            with FileLock(self.path):
                self.assertEqual(self.path.with_name(folder).stat().st_mode & 0o7777, expected)

    def test_a_loss_raises_and_leaves_it_usable(self):
        lock = FileLock(Path(self.folder, "a"))
        with self.assertRaises(yfs_lock.LockLost), lock:
            yfs_lock.Client(f"local:{self.folder}/.yfs-locks").break_lock("a")
        with lock:
            lock.grant.check()

    def test_a_forked_child_does_not_hold_it_and_takes_turns(self):
        script = """
            import os, pathlib, warnings
            warnings.simplefilter("ignore", DeprecationWarning)
            lock, counter = yfs_lock.FileLock("a.lock"), pathlib.Path("counter")
            with lock:
                counter.write_text("0")
                child = os.fork()
                assert lock.is_locked == bool(child)
            for _ in range(200):
                with lock:
                    counter.write_text(str(int(counter.read_text()) + 1))
            if child:
                print(os.wait()[1], counter.read_text())
        """
        self.assertEqual(self.finish(self.start(script)), "0 400\n")
