//! The names that `--encoding` takes.

use encoding_rs::Encoding;

use crate::{ErrorKind, Result};

pub fn encoding_named(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        let examples = "latin1, windows-1251, shift_jis, gbk or utf-16le";
        ErrorKind::Invalid.because(format!("the encoding {label:?} is unknown; names are like {examples}"))
    })
}
