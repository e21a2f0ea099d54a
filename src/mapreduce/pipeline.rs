//! Has the shell report the stages of a pipeline that fail, but none that was only cut off.
//!
//! The shell's `pipefail` cannot do that, where it exists. It fails `sort | head`, it lets the SIGPIPE
//! of `sort` hide the status of `bad` in `bad | sort | head`, and it forgets `bad | sort` once another
//! command has run. So each stage is put in a subshell, which looks at that stage's own status.
//!
//! No status says that a stage was cut off: Python then exits with 1. So a `cat` follows the stage,
//! which dies just when some output was not wanted. The subshell of a failed stage writes one more
//! line to that `cat`, and notes the failure only if it survives.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::limits::MAX_SHELL_NESTING;
use crate::{ErrorKind, Result};

/// Names the file to which a failed stage adds its status.
pub const FAILURES_VARIABLE: &str = "YFS_MR_FAILURES";

/// They have no newline, so that the shell's messages give the user's line numbers.
const FUNCTIONS: &str = concat!(
    r#"yfs_fail() { echo $1 >>"$YFS_MR_FAILURES" || kill -s KILL $$; }; "#,
    "yfs_note() { [ $1 = 0 ] || ! echo 2>/dev/null || yfs_fail $1; }; ",
    // A relay that is missing or killed would otherwise pass for a reader that wants no more.
    "yfs_relay() { PATH=$PATH:/usr/bin:/bin; command cat || case $? in 141) ;; 1??) yfs_fail $?; esac; }; ",
    "yfs_return() { return $1; }; ",
);

/// The stage sees the `$?` of the command before it, which must not set off `set -e`.
const BEFORE_STAGE: &str = " ( yfs_status=$?; trap 'yfs_note $?' EXIT; ( yfs_return $yfs_status && :; ";

pub fn has_pipeline(script: &OsStr) -> bool {
    stages(script.as_bytes()).is_none_or(|stages| !stages.is_empty())
}

pub fn with_checked_stages(script: &OsStr) -> Result<OsString> {
    let script = script.as_bytes();
    let Some(stages) = stages(script) else {
        let reason =
            format!("the command is nested over {MAX_SHELL_NESTING} deep; --no-pipefail runs it unchecked");
        return Err(ErrorKind::Limit.because(reason));
    };
    let mut insertions = Vec::new();
    for PipelineStage { text, is_last } in stages {
        insertions.push((text.start, BEFORE_STAGE));
        insertions.push((text.end, if is_last { " ) )" } else { " ) ) | yfs_relay" }));
    }
    insertions.sort_by_key(|&(place, _)| place);
    let mut checked = Vec::from(if insertions.is_empty() { "" } else { FUNCTIONS });
    let mut copied = 0;
    for (place, insertion) in insertions {
        checked.extend([&script[copied..place], insertion.as_bytes()].concat());
        copied = place;
    }
    checked.extend(&script[copied..]);
    Ok(OsString::from_vec(checked))
}

struct PipelineStage {
    text: Range<usize>,
    is_last: bool,
}

/// The stages whose status the script never sees: all but the last, and that too if the next command
/// simply follows. None if the script is nested too deep.
fn stages(script: &[u8]) -> Option<Vec<PipelineStage>> {
    let mut scanner = Scanner {
        script,
        at: 0,
        depth: 0,
        is_too_deep: false,
        document_ends: Vec::new(),
        stages: Vec::new(),
    };
    scanner.commands();
    (!scanner.is_too_deep).then_some(scanner.stages)
}

/// Knows as much of the shell's grammar as it takes to find where commands start and end.
struct Scanner<'a> {
    script: &'a [u8],
    at: usize,
    depth: usize,
    is_too_deep: bool,
    /// The last lines of the here-documents that start after the next newline.
    document_ends: Vec<Vec<u8>>,
    stages: Vec<PipelineStage>,
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.script[self.at..]
    }

    fn skip(&mut self, count: usize) {
        self.at = self.script.len().min(self.at + count);
    }

    fn take(&mut self, text: &str) -> bool {
        let is_next = self.rest().starts_with(text.as_bytes());
        if is_next {
            self.skip(text.len());
        }
        is_next
    }

    fn take_until(&mut self, end: u8) -> &'a [u8] {
        let taken = self.rest().split(|&byte| byte == end).next().unwrap_or_default();
        self.skip(taken.len());
        taken
    }

    fn nested<T>(&mut self, scan: impl FnOnce(&mut Self) -> T) -> T {
        if self.depth == MAX_SHELL_NESTING {
            (self.at, self.is_too_deep) = (self.script.len(), true);
        }
        self.depth += 1;
        let found = scan(self);
        self.depth -= 1;
        found
    }

    /// Reads a list of commands, and gives the token that ends it.
    fn commands(&mut self) -> &'a [u8] {
        let mut command: Option<Range<usize>> = None;
        let (mut takes_keyword, mut in_pipeline) = (true, false);
        let mut last_stage = None;
        loop {
            let (start, token) = self.token();
            match (token, takes_keyword) {
                (b"" | b")" | b";;" | b";&", _) | (b"}" | b"fi" | b"done" | b"esac", true) => return token,
                (b"\n", _) if command.is_none() => {}
                (b"|", _) => {
                    self.stages.extend(command.take().map(|text| PipelineStage { text, is_last: false }));
                    (takes_keyword, in_pipeline) = (true, true);
                }
                (b"!", true) => {}
                (b";" | b"\n" | b"&" | b"&&" | b"||" | b"|&", _)
                | (b"then" | b"elif" | b"else" | b"do", true) => {
                    let is_dropped = in_pipeline && matches!(token, b";" | b"\n") && !self.reads_status();
                    last_stage = command.take().filter(|_| is_dropped);
                    (takes_keyword, in_pipeline) = (true, false);
                }
                _ => {
                    self.stages.extend(last_stage.take().map(|text| PipelineStage { text, is_last: true }));
                    takes_keyword = (takes_keyword || token.starts_with(b"(")) && self.compound(token);
                    command = Some(command.map_or(start, |text| text.start)..self.at);
                }
            }
        }
    }

    /// Whether the next line or command has `$?`.
    fn reads_status(&self) -> bool {
        let next = self.rest().trim_ascii_start().split(|byte| b";\n".contains(byte)).next();
        memchr::memmem::find(next.unwrap_or_default(), b"$?").is_some()
    }

    /// Reads the rest of the command that `token` opens, if it opens one.
    fn compound(&mut self, token: &[u8]) -> bool {
        match token {
            b"(" | b"{" | b"if" | b"while" | b"until" => _ = self.nested(Self::commands),
            b"for" | b"select" => {
                if self.token().1 == b"((" {
                    self.arithmetic();
                }
                self.nested(Self::commands);
            }
            b"case" => {
                self.tokens_until(&[b"in"]);
                while self.tokens_until(&[b")", b"esac"]) == b")" && self.nested(Self::commands) != b"esac" {}
            }
            b"((" => self.arithmetic(),
            b"[[" => _ = self.tokens_until(&[b"]]"]),
            b"function" => _ = self.token(),
            _ => return false,
        }
        true
    }

    fn tokens_until(&mut self, ends: &[&[u8]]) -> &'a [u8] {
        loop {
            let (_, token) = self.token();
            if token.is_empty() || ends.contains(&token) {
                return token;
            }
        }
    }

    /// The next operator or word, and where it starts. It is empty at the script's end.
    fn token(&mut self) -> (usize, &'a [u8]) {
        const OPERATORS: [&str; 20] = [
            "<<<", "<<-", "<<", "<&", ">&", ">|", "&>", "&&", "||", "|&", ";;", ";&", "((", "(", ")", "<",
            ">", "|", "&", ";",
        ];
        while self.take(" ") || self.take("\t") || self.take("\\\n") {}
        if self.take("#") {
            self.take_until(b'\n');
        }
        let start = self.at;
        if self.take("\n") {
            self.skip_documents();
            return (start, b"\n");
        }
        match OPERATORS.into_iter().find(|operator| self.take(operator)) {
            Some("<<" | "<<-") => {
                let (_, word) = self.nested(Self::token);
                let unquoted = word.iter().copied().filter(|byte| !br#"'"\"#.contains(byte));
                self.document_ends.push(unquoted.collect());
            }
            Some(_) => {}
            None => self.text_until(b" \t\n|&;<>()", false),
        }
        (start, &self.script[start..self.at])
    }

    fn skip_documents(&mut self) {
        for end in std::mem::take(&mut self.document_ends) {
            while !self.rest().is_empty() {
                while self.take("\t") {}
                let line = self.take_until(b'\n');
                self.skip(1);
                if line == end {
                    break;
                }
            }
        }
    }

    /// Passes quotes and expansions, and stops before any of `ends` outside them.
    fn text_until(&mut self, ends: &[u8], in_quotes: bool) {
        while self.rest().first().is_some_and(|byte| !ends.contains(byte)) {
            if self.take("\\") {
                self.skip(1);
            } else if self.take("$((") {
                self.nested(Self::arithmetic);
            } else if self.take("$(") {
                self.nested(Self::commands);
            } else if self.take("${") {
                self.nested(|scanner| scanner.text_until(b"}", in_quotes));
            } else if self.take("\"") {
                self.nested(|scanner| scanner.text_until(b"\"", true));
                self.skip(1);
            } else if self.take("`") {
                self.nested(Self::backquoted);
            } else if !in_quotes && self.take("$'") {
                self.escaped_until("'");
            } else if !in_quotes && self.take("'") {
                self.take_until(b'\'');
                self.skip(1);
            } else {
                self.skip(1);
            }
        }
    }

    /// Its commands are read only if it has no backslash, which the shell would remove first.
    fn backquoted(&mut self) {
        let (script, start) = (self.script, self.at);
        self.escaped_until("`");
        if let Some(within) = script[start..self.at].strip_suffix(b"`").filter(|text| !text.contains(&b'\\'))
        {
            let end = self.at;
            (self.script, self.at) = (&script[..start + within.len()], start);
            self.commands();
            (self.script, self.at) = (script, end);
        }
    }

    fn escaped_until(&mut self, end: &str) {
        while !self.rest().is_empty() && !self.take(end) {
            self.take("\\");
            self.skip(1);
        }
    }

    /// Passes what follows `((`.
    fn arithmetic(&mut self) {
        let mut open = 2;
        while open > 0 && !self.rest().is_empty() {
            self.text_until(b"()", false);
            open += if self.rest().starts_with(b"(") { 1 } else { -1 };
            self.skip(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::testing::seeded;

    #[test]
    fn the_stages_whose_status_would_be_lost_are_found() {
        let cases: [(&str, &[&str]); _] = [
            ("a 2>&1 | b x|c", &["a 2>&1", "b x"]),
            (r#"a '|' "|" \| ${x#|} $((1|2)) `b\|c` >| f || d # e | f"#, &[]),
            ("{ a | b; c `d | e`; }; if f | g\nthen :; fi", &["a", "b", "d", "f"]),
            ("! a |\n b && c | d", &["a", "c"]),
            ("a | b; c | d # e\nf | g; echo $?", &["a", "b", "c", "d", "f"]),
            ("{ a | b; } | (c) | d", &["a", "{ a | b; }", "(c)"]),
            ("if a | b; then c | d; fi | e", &["a", "c", "if a | b; then c | d; fi"]),
            ("for x do a | b; done; while c; do echo done | d; done", &["a", "echo done"]),
            ("case $x in a|b) c | d;; (e|f) g | h; esac", &["c", "g"]),
            (r#"echo "it's $(a ")" | b)" | c"#, &[r#"a ")""#, r#"echo "it's $(a ")" | b)""#]),
            ("cat <<'E' | a\n' b | c\nE\nd | e", &["cat <<'E'", "a", "d"]),
            ("f() { a | b; }; function g { c | d; }; [[ x =~ y|z ]]", &["a", "c"]),
        ];
        for (script, expected) in cases {
            let found = stages(script.as_bytes()).unwrap().into_iter().map(|stage| &script[stage.text]);
            assert_eq!(Vec::from_iter(found), expected, "{script}");
        }
    }

    #[test]
    fn no_depth_of_nesting_overflows_the_stack() {
        for opening in ["( ", "$(", "\"${", "$((", "<< ", "case x in y) "] {
            assert!(stages(opening.repeat(50_000).as_bytes()).is_none());
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]
        #[test]
        fn stages_of_any_text_nest_and_do_not_cross(
            script in r#"([a|;&(){}<>'"`$#\\ \n]| \| |if |fi|case | in |esac|for |done){0,24}"#,
        ) {
            let found = stages(script.as_bytes()).unwrap();
            for (number, PipelineStage { text: later, .. }) in found.iter().enumerate() {
                prop_assert!(later.start < later.end && later.end <= script.len());
                for PipelineStage { text: earlier, .. } in &found[..number] {
                    let holds = |a: &Range<usize>, b: &Range<usize>| a.start <= b.start && b.end <= a.end;
                    let is_apart = earlier.end <= later.start || later.end <= earlier.start;
                    prop_assert!(is_apart || holds(later, earlier) || holds(earlier, later));
                }
            }
        }
    }
}
