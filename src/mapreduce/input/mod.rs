//! From the files that a job names to the text that its mappers get.

mod compression;
pub mod csv;
pub mod find;
mod format;
mod hadoop;
mod header;
mod lines;
mod notice;
pub mod pack;
mod pipe;
pub mod split;
pub mod survey;
pub mod text;
