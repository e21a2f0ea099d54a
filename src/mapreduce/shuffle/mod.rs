//! From a mapper's records to a reducer's: combining, sorting, storing and merging.

pub mod combiner;
pub mod merge;
pub mod order;
pub mod record;
pub mod segment;
pub mod sorter;
