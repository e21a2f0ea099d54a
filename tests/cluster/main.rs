//! Failover on a real etcd. Each test makes network namespaces, so run it with `make test-cluster`.

mod chaos;
mod cluster;
mod failover;
mod network;
mod settings;
mod store;
#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod support;
