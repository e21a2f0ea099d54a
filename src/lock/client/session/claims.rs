//! The holds that a session carries into a new term, a message at a time.

use crate::limits::{MAX_ATTACHMENTS_PER_MESSAGE, MAX_NAMES_PER_MESSAGE};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Attachment;

type Claim = (Name, Mode, Token);

#[derive(Default)]
pub struct Claims {
    plain: Vec<Claim>,
    attached: Vec<(Claim, Attachment)>,
}

impl Claims {
    pub fn push(&mut self, claim: Claim, attachment: Option<&Attachment>) {
        match attachment {
            Some(attachment) => self.attached.push((claim, attachment.clone())),
            None => self.plain.push(claim),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.attached.is_empty()
    }

    pub fn take_part(&mut self) -> (Vec<Claim>, Vec<Attachment>) {
        if self.attached.is_empty() {
            return (
                self.plain.split_off(self.plain.len().saturating_sub(MAX_NAMES_PER_MESSAGE)),
                Vec::new(),
            );
        }
        self.attached.drain(self.attached.len().saturating_sub(MAX_ATTACHMENTS_PER_MESSAGE)..).unzip()
    }
}
