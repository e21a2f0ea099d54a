//! Those who may write the folder may use what is in it, and nobody else.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rustix::fs::{XattrFlags, fgetxattr, fgetxattr_query, removexattr, setxattr};
use rustix::io::Errno;

use crate::sys;

const ACL: &str = "system.posix_acl_access";
const ACL_VERSION: u32 = 2;
/// The kinds of entry, in the order that the kernel wants.
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWN_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const NO_ID: u32 = u32::MAX;
const WRITE: u16 = 2;
const READ_AND_WRITE: u16 = 6;

/// A folder's.
#[derive(Debug, PartialEq, Eq)]
pub struct FolderRights {
    owner: u32,
    group: u32,
    mode: u32,
    /// The users and groups of its POSIX ACL, its own group too, and whether each may write.
    listed: Vec<(u16, u32, bool)>,
}

impl FolderRights {
    pub fn of(folder: &File) -> io::Result<Self> {
        let facts = folder.metadata()?;
        let mut acl = match fgetxattr_query(folder, ACL) {
            Ok(length) => vec![0; length],
            Err(Errno::NODATA | Errno::NOTSUP) => Vec::new(),
            Err(cause) => return Err(cause.into()),
        };
        if !acl.is_empty() {
            let length = fgetxattr(folder, ACL, &mut acl[..])?;
            acl.truncate(length);
        }
        Ok(Self::new(facts.uid(), facts.gid(), facts.mode(), &acl))
    }

    fn new(owner: u32, group: u32, mode: u32, acl: &[u8]) -> Self {
        let mut listed = Vec::new();
        for &[k0, k1, rights, _, i0, i1, i2, i3] in acl.get(4..).unwrap_or_default().as_chunks().0 {
            // With an ACL, the mode shows the mask where the group's rights would be.
            let may_write = u16::from(rights) & WRITE != 0 && mode & 0o020 != 0;
            match u16::from_le_bytes([k0, k1]) {
                OWN_GROUP => listed.push((GROUP, group, may_write)),
                kind @ (USER | GROUP) => listed.push((kind, u32::from_le_bytes([i0, i1, i2, i3]), may_write)),
                _ => {}
            }
        }
        Self { owner, group, mode, listed }
    }

    /// Whoever can write the folder can pose as its server. Its owner chooses who that is, so a
    /// stranger's is taken only if it is shared with us or a group of ours, and not with everyone.
    pub fn why_foreign(&self, user: u32, is_in_group: impl Fn(u32) -> bool) -> Option<String> {
        let Self { owner, group, mode, listed } = self;
        if mode & libc::S_ISVTX != 0 && mode & 0o022 != 0 {
            return Some(
                "others can put files in it that only they can remove; name a folder inside it".into(),
            );
        }
        if *owner == user || *owner == 0 {
            return None;
        }
        let is_ours =
            |&(kind, id, may_write)| may_write && if kind == USER { id == user } else { is_in_group(id) };
        let is_shared = match listed.is_empty() {
            true => is_ours(&(GROUP, *group, mode & 0o020 != 0)),
            false => listed.iter().any(is_ours),
        };
        if is_shared && mode & 0o002 == 0 {
            return None;
        }
        Some(format!("user {owner} controls it; use a folder of your own, of root's, or of a group of yours"))
    }

    /// The mode of a file in the folder, before it has any ACL.
    pub fn mode_of_files(&self) -> u32 {
        let writers = self.mode & if self.listed.is_empty() { 0o022 } else { 0 };
        0o600 | writers | writers << 1
    }

    /// For a file of the caller's, which may be open as a mere path.
    pub fn give_to(&self, file: &File) -> io::Result<()> {
        let path = sys::path_of(file);
        // The folder's owner need not be in its group.
        let _ = chown(&path, None, Some(self.group));
        if !self.listed.is_empty() {
            return Ok(setxattr(path, ACL, &self.acl_of_files(), XattrFlags::empty())?);
        }
        // It may have one from the folder's default, or from earlier.
        let _ = removexattr(&path, ACL);
        fs::set_permissions(path, Permissions::from_mode(self.mode_of_files()))
    }

    /// A file's owner and group need not be the folder's, so those get entries of their own.
    fn acl_of_files(&self) -> Vec<u8> {
        let others = (OTHERS, NO_ID, self.mode & 0o002 != 0);
        let mut entries = vec![(OWNER, NO_ID, true), (OWN_GROUP, NO_ID, false), (MASK, NO_ID, true), others];
        // The kernel wants them in order, and each once.
        for &(kind, id, may_write) in [(USER, self.owner, true)].iter().chain(&self.listed) {
            match entries.binary_search_by_key(&(kind, id), |&(kind, id, _)| (kind, id)) {
                Ok(index) => entries[index].2 |= may_write,
                Err(index) => entries.insert(index, (kind, id, may_write)),
            }
        }
        let mut acl = ACL_VERSION.to_le_bytes().to_vec();
        for (kind, id, may_write) in entries {
            acl.extend(kind.to_le_bytes());
            acl.extend(if may_write { READ_AND_WRITE } else { 0 }.to_le_bytes());
            acl.extend(id.to_le_bytes());
        }
        acl
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_ours_roots_or_shared_with_us() {
        let (us, stranger, ours, theirs) = (1000, 1001, 50, 51);
        let reads = (GROUP, ours, false);
        for (mode, owner, group, listed, is_taken) in [
            (0o700, us, theirs, vec![], true),
            (0o777, us, theirs, vec![], true),
            (0o777, 0, theirs, vec![], true),
            (0o2770, stranger, ours, vec![], true),
            (0o1777, 0, theirs, vec![], false),
            (0o770, stranger, theirs, vec![], false),
            (0o750, stranger, ours, vec![], false),
            (0o777, stranger, ours, vec![], false),
            (0o770, stranger, ours, vec![(USER, 7, true), reads], false),
            (0o770, stranger, ours, vec![(USER, us, true), reads], true),
            (0o770, stranger, theirs, vec![(GROUP, ours, true)], true),
        ] {
            let rights = FolderRights { owner, group, mode, listed };
            assert_eq!(rights.why_foreign(us, |group| group == ours).is_none(), is_taken, "{rights:?}");
        }
    }
}
