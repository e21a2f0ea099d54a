//! The programs in `examples/` do what the manual says.

use crate::harness::Build;

#[test]
fn the_rpc_service_answers_its_client() {
    assert_eq!(Build::new("examples/rpc_service.c").link().run(&[]), "hello, world\n");
}
