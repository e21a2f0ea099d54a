use crossbeam::channel::{Receiver, Sender, unbounded};

use super::*;
use crate::sys::refuse_threads;

const PATIENCE: Duration = Duration::from_secs(60);

/// Occupies a thread until the sender is dropped.
fn block_a_thread(pool: &ThreadPool) -> Sender<()> {
    let ((gate, opened), (start, started)) = (unbounded(), unbounded());
    pool.run(0, Weak::new(), move |_| {
        start.send(()).unwrap();
        let _ = opened.recv();
    });
    started.recv_timeout(PATIENCE).unwrap();
    gate
}

fn queue(pool: &ThreadPool) -> Receiver<Result<()>> {
    let (sender, outcome) = unbounded();
    pool.run(0, Weak::new(), move |start| sender.send(start).unwrap());
    outcome
}

#[test]
fn with_no_thread_at_all_a_job_is_refused_at_once() {
    let pool = ThreadPool::new("test", 8, 8);
    refuse_threads(true);
    assert_eq!(queue(&pool).try_recv().unwrap().unwrap_err().kind(), ErrorKind::System);
    assert_eq!(pool.reserve_thread().unwrap_err().kind(), ErrorKind::System);
}

#[test]
fn a_job_without_a_thread_gets_the_first_that_is_free_or_can_start() {
    for frees_thread in [true, false] {
        refuse_threads(false);
        let pool = ThreadPool::new("test", 8, 8);
        let gate = block_a_thread(&pool);
        refuse_threads(true);
        let outcome = queue(&pool);
        let retry_at = pool.catch_up(Time::ZERO);
        assert!(retry_at < Time::NEVER && outcome.is_empty());
        if frees_thread {
            gate.send(()).unwrap();
        } else {
            refuse_threads(false);
            assert_eq!(pool.catch_up(retry_at), Time::NEVER);
        }
        assert_eq!(outcome.recv_timeout(PATIENCE), Ok(Ok(())));
        drop(gate);
        assert!(pool.stop(PATIENCE));
    }
}

#[test]
fn a_job_that_is_stuck_is_told_so_unless_a_thread_is_reserved() {
    for reserved in [false, true] {
        refuse_threads(false);
        let pool = ThreadPool::new("test", 8, 8);
        if reserved {
            pool.reserve_thread().unwrap();
        }
        let gate = block_a_thread(&pool);
        refuse_threads(true);
        let outcome = queue(&pool);
        pool.catch_up(Time::ZERO);
        pool.catch_up(Time::ZERO + MAX_WAIT_FOR_A_THREAD);
        drop(gate);
        let outcome = outcome.recv_timeout(PATIENCE).unwrap().map_err(|error| error.kind());
        assert_eq!(outcome, if reserved { Ok(()) } else { Err(ErrorKind::System) });
        assert!(pool.stop(PATIENCE));
    }
}

#[test]
fn a_burst_of_jobs_that_wait_for_each_other_gets_every_sleeping_thread() {
    const JOBS: usize = 16;
    let (pool, (end, ended)) = (ThreadPool::with_settings("test", JOBS, JOBS, 1 << 20, true), unbounded());
    for _ in 0..50 {
        let all_run = Arc::new(std::sync::Barrier::new(JOBS));
        for _ in 0..JOBS {
            let (all_run, end) = (all_run.clone(), end.clone());
            pool.run(0, Weak::new(), move |start| end.send(start.map(|()| all_run.wait())).unwrap());
        }
        for _ in 0..JOBS {
            // A thread that nobody woke would come only when its idle time is up.
            ended.recv_timeout(IDLE_THREAD_LIFE * 9 / 10).unwrap().unwrap();
        }
    }
    assert!(pool.stop(PATIENCE));
}

#[test]
fn the_threads_of_a_burst_end_under_a_light_load() {
    const THREADS: usize = 8;
    let mut pool = ThreadPool::new("test", THREADS, THREADS);
    Arc::get_mut(&mut pool.0).unwrap().idle_life = Duration::from_millis(200);
    let gates = [(); THREADS].map(|()| block_a_thread(&pool));
    assert_eq!(pool.state().threads, THREADS);
    drop(gates);
    let until = Time::now() + PATIENCE;
    // Each thread would get a job several times in its life, if they took turns.
    for left in [1, 0] {
        while pool.state().threads > left {
            if left > 0 {
                assert_eq!(queue(&pool).recv_timeout(PATIENCE), Ok(Ok(())));
            }
            assert!(Time::now() < until);
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

#[test]
fn a_reserved_pool_takes_jobs_past_its_limit_and_says_that_it_is_full() {
    let pool = ThreadPool::new("test", 1, 2);
    pool.reserve_thread().unwrap();
    let (gate, (ran, runs)) = (block_a_thread(&pool), unbounded());
    for index in 0..5 {
        let ran = ran.clone();
        assert_eq!(pool.is_full(), index >= 2);
        assert!(pool.run_reserved(move || ran.send(()).unwrap()));
    }
    drop(gate);
    assert!(pool.stop(PATIENCE));
    assert_eq!(runs.len(), 5);
}

#[test]
fn a_job_that_stops_its_pool_runs_those_that_have_no_other_thread() {
    let pool = ThreadPool::new("test", 8, 8);
    pool.reserve_thread().unwrap();
    let ((go, gone), (stop, stopped)) = (unbounded::<Receiver<_>>(), unbounded());
    let its_pool = pool.clone();
    pool.run(0, Weak::new(), move |_| {
        let outcome = gone.recv().unwrap();
        its_pool.stop(PATIENCE);
        stop.send(outcome.try_recv()).unwrap();
    });
    refuse_threads(true);
    go.send(queue(&pool)).unwrap();
    assert_eq!(stopped.recv_timeout(PATIENCE), Ok(Ok(Ok(()))));
}
