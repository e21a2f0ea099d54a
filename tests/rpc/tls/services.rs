//! The services built on RPC, under TLS.

use std::ops::ControlFlow;
use std::{fs, thread};

use yfs::ErrorKind;
use yfs::mapreduce::{self, Coordinator, Job, Program};

use super::options;
use crate::support::assert_fails;

#[test]
fn a_mapreduce_job_takes_only_workers_with_a_good_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let (input, output) = (directory.path().join("in"), directory.path().join("out"));
    fs::write(&input, "pear\nfig\npear\n").unwrap();
    let program = Program::Commands { map: "cat".into(), reduce: Some("uniq".into()) };
    let mut job = Job::new(program.clone(), vec![input], output.clone());
    job.reduces = 1;
    let coordinator = Coordinator::listen(&job, &format!("0{}", options("server"))).unwrap();
    let address = coordinator.address();
    let work = move |options: &str| mapreduce::work(&program, &format!("{address}{options}"));

    assert_fails(work(""), ErrorKind::Denied, "takes only TLS");
    assert_fails(work(&options("stranger")), ErrorKind::Denied, "unknown authority");
    let worker = thread::spawn(move || work(&options("alice")));
    coordinator.run(|_| ControlFlow::Continue(())).unwrap();
    worker.join().unwrap().unwrap();
    assert_eq!(fs::read_to_string(output.join("mr-out-0")).unwrap(), "fig\npear\n");
}
