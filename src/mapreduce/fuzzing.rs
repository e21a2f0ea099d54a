//! The fuzz target for the segments of a map output.

use std::io::Write;

use tempfile::NamedTempFile;

use super::shuffle::segment::{Cursor, INDEX_ENTRY_BYTES, Segment, SegmentWriter};
use crate::Result;

type Records = Vec<(Vec<u8>, Vec<u8>)>;

pub fn segment_seeds() -> Vec<Vec<u8>> {
    vec![
        include_bytes!("../../tests/compat/fixtures/job/.counts.yfs-mr/maps/0").to_vec(),
        include_bytes!("../../tests/compat/fixtures/job/.counts.yfs-mr/maps/2").to_vec(),
    ]
}

/// Even with the right checksums, a map output is called damaged or gives records that can be stored again.
pub fn check_segment(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    repair_checksums(&mut bytes);
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(&bytes).unwrap();
    match Segment::of_map_output(file.path().into(), 0).and_then(read_all) {
        Ok(records) => {
            let mut writer = SegmentWriter::spill(&std::env::temp_dir()).unwrap();
            for (key, value) in &records {
                writer.push(key, value).unwrap();
            }
            assert_eq!(writer.end_segment().and_then(read_all), Ok(records));
            true
        }
        Err(error) => {
            assert!(error.to_string().contains("it is damaged"), "{error}");
            false
        }
    }
}

fn read_all(segment: Segment) -> Result<Records> {
    let (mut cursor, mut records) = (Cursor::new(segment), Records::new());
    while cursor.advance()?.is_some() {
        records.push((cursor.key().to_vec(), cursor.value().to_vec()));
    }
    Ok(records)
}

/// Of the first partition's index entry and blocks, for as far as the file holds them.
fn repair_checksums(file: &mut [u8]) {
    let Some(entry) = file.first_chunk_mut::<INDEX_ENTRY_BYTES>() else { return };
    let (bounds, checksum) = entry.split_at_mut(16);
    checksum.copy_from_slice(&crc32fast::hash(bounds).to_le_bytes());
    let start = u64::from_le_bytes(*bounds.first_chunk().unwrap()) as usize;

    let mut blocks = file.get_mut(start..).unwrap_or_default();
    while let Some((header, rest)) = blocks.split_first_chunk_mut::<8>() {
        let length = u32::from_le_bytes(*header.first_chunk().unwrap()) as usize;
        let Some((records, rest)) = rest.split_at_mut_checked(length) else { return };
        header[4..].copy_from_slice(&crc32fast::hash(records).to_le_bytes());
        blocks = rest;
    }
}
