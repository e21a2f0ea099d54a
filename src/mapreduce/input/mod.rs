//! From the files that a job names to the text that its mappers get.

mod format;
pub mod split;
pub mod text;
