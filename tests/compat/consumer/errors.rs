use yfs::{Error, ErrorKind};

use super::{is_copy, is_value};

#[test]
fn every_kind_keeps_its_code() {
    use ErrorKind::*;
    let of_the_lock_protocol = [Retry, Rpc, NotFound, NotHeld];
    let of_the_library = [
        Timeout,
        BadArguments,
        BadReply,
        Forgotten,
        ServerRestarted,
        Bind,
        Cancelled,
        Unreachable,
        Invalid,
        NoProcedure,
        Limit,
        System,
        Handler,
        Lost,
        Unsupported,
        Forked,
        Internal,
        Denied,
        Store,
        Standby,
        JobFailed,
    ];
    let codes = (1..=4).chain((-21..=-1).rev());
    for (kind, code) in of_the_lock_protocol.into_iter().chain(of_the_library).zip(codes) {
        assert_eq!((kind.code(), kind as i32, ErrorKind::from_code(code)), (code, code, Some(kind)));
    }
    assert_eq!(ErrorKind::from_code(0), None);
}

#[test]
fn an_error_has_a_kind_and_a_text() {
    is_value::<Error>();
    is_value::<ErrorKind>();
    is_copy::<ErrorKind>();
    let failure: yfs::Result<()> = Err(ErrorKind::Lost.into());
    let Err(error): yfs::Result<(), Error> = failure else { unreachable!() };
    assert_eq!((error.kind(), error.to_string()), (ErrorKind::Lost, ErrorKind::Lost.to_string()));
    let boxed: Box<dyn std::error::Error + Send + Sync> = ErrorKind::Invalid.because("a reason").into();
    assert_eq!(boxed.to_string(), "a reason");
}
