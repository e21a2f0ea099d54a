//! Failover on a real etcd. Each test makes network namespaces, so run it with `make test-cluster`.

mod chaos;
mod cluster;
mod failover;
mod login;
mod manual;
mod network;
mod released;
mod scarcity;
mod settings;
#[path = "../scarcity/shim.rs"]
mod shim;
mod store;
#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod support;
