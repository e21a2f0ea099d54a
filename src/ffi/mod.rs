//! The C ABI. The doc comments of what is `pub` here become `include/yfs.h`; run `make header`.
//!
//! "The header's rules" in a safety comment are those at the top of that file: a pointer is NULL
//! or valid for the call, and a handle has not been freed when a call begins.
#![allow(unsafe_code, non_camel_case_types)]

// In the order of the header.
mod status;

mod logging;

mod lock_client;
mod lock_server;

mod marshall;
mod unmarshall;

mod rpcc;
mod rpcs;

#[cfg_attr(not(feature = "mapreduce"), path = "no_mapreduce.rs")]
mod mapreduce;

mod arguments;
mod call;
mod guard;
mod handle;
mod last_error;
mod user_data;
