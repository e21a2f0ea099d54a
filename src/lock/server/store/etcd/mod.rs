//! The state store in etcd, which also chooses the one server that may serve.
//!
//! The election and the layout need no etcd client, so every build tests them.

pub mod election;
pub mod layout;
#[cfg(feature = "etcd")]
mod login;
#[cfg(feature = "etcd")]
mod members;
#[cfg(feature = "etcd")]
mod settings;
#[cfg(feature = "etcd")]
mod store;

#[cfg(feature = "etcd")]
pub use {settings::EtcdSettings, store::Etcd};
