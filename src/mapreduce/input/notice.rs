//! A warning that is given once, however many files deserve it.

#[derive(Default)]
pub struct OneWarning {
    first: String,
    count: u64,
}

impl OneWarning {
    pub fn add(&mut self, text: String) {
        if self.count == 0 {
            self.first = text;
        }
        self.count += 1;
    }

    pub fn log(self) {
        match self {
            Self { count: 0, .. } => {}
            Self { first, count: 1 } => log::warn!("{first}"),
            Self { first, count } => log::warn!("{first} (the first of {count} such files)"),
        }
    }
}
