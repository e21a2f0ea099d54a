//! Man pages and shell completions, made from the definitions that parse the arguments.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

/// Writes them under `share`, each where its reader looks for it.
pub fn write_all(mut command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), &name, &mut script);
        io::Write::write_all(&mut create(&share.join(path))?, &script)?;
    }
    command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, &share.join("man/man1"))
}

fn write_pages(command: &Command, directory: &Path) -> io::Result<()> {
    let page = Man::new(command.clone()).source(concat!("yfs ", env!("CARGO_PKG_VERSION")));
    let file = &mut create(&directory.join(page.get_filename()))?;
    page.render_title(file)?;
    page.render_name_section(file)?;
    page.render_synopsis_section(file)?;
    page.render_description_section(file)?;
    page.render_options_section(file)?;
    if command.has_subcommands() {
        page.render_subcommands_section(file)?;
    }
    if let Some(text) = command.get_after_long_help().or(command.get_after_help()) {
        closing_sections(&text.to_string()).to_writer(file)?;
    }
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        write_pages(subcommand, directory)?;
    }
    Ok(())
}

/// Turns the help's "Examples:" and the like into sections that keep their layout.
fn closing_sections(text: &str) -> Roff {
    let mut roff = Roff::new();
    for line in text.lines() {
        match line.strip_suffix(':').filter(|_| !line.starts_with(' ')) {
            Some(heading) => roff.control("SH", [heading.to_uppercase().as_str()]).control("nf", []),
            None => roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]),
        };
    }
    roff
}

fn create(path: &Path) -> io::Result<File> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    File::create(path)
}
