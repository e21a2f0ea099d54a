//! The values that release 54091a8 left in etcd. `tests/compat/README.md` says how.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;

use crate::cluster::Cluster;
use crate::network::run;

#[path = "../compat/roster.rs"]
mod roster;

#[test]
fn the_released_values_open_whole() {
    let mut cluster = Cluster::plan("http", 1);
    cluster.start_etcd();
    let value_file = cluster.directory.path().join("value");
    for line in include_str!("../compat/fixtures/etcd/values.txt").lines() {
        let (key, value) = line.split_once(' ').unwrap();
        fs::write(&value_file, hex::decode(value).unwrap()).unwrap();
        let mut put = cluster.etcdctl("put");
        run(put.arg(OsStr::from_bytes(&hex::decode(key).unwrap())).stdin(File::open(&value_file).unwrap()));
    }

    let address = cluster.add_server(&cluster.url(0), &[]).address();
    cluster.active();
    roster::assert_served_whole(&address, include_str!("../compat/fixtures/etcd/status.json"));
}
